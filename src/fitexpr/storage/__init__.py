"""The stored forms of states and models: Parquet files, pickles and Spark tables."""
