"""The backends for polars DataFrames, LazyFrames and expressions."""
