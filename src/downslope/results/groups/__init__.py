"""Many fits of one formula, one for each group of a table."""
