"""Huber and quantile lines, from sums over the rows whose side is certain, and the few rows whose side is not."""
