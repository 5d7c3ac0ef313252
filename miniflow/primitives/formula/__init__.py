"""Formulas: what one element is, its derivatives, and how each device computes it."""
