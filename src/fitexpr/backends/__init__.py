"""Adapters that read each dataframe library's columns and build its result frames."""
