"""Covariances, tests, scores and checks."""
