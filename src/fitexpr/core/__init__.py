"""The protocols between operations and backends, and the argument handling that they share."""
