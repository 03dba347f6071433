"""Absorbing fixed effects, by iterating over levels and never over rows."""
