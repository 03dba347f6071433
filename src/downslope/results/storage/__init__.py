"""Saved models: versioned JSON, described in docs/model-files.md."""
