"""Model, Fit and saved files."""
