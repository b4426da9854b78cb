"""Least squares and analysis of variance, vectorized over groups."""
