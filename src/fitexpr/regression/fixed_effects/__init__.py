"""Absorbed fixed effects, which are subtracted from each column instead of adding dummy columns."""
