"""Summaries, from plain data."""
