"""The backend for pandas DataFrames and group-bys."""
