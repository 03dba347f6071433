"""Files and frames become clean batches. Knows nothing of formulas."""
