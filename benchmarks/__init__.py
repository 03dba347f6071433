"""downslope beside its peers: `python -m benchmarks`."""
