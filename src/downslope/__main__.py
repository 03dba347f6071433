from downslope.cli import main

main()
