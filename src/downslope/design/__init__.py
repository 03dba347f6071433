"""Formulas, bases and splits turn batches and arrays into Rows."""
