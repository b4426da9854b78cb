"""Data, reference implementations and interfaces that the tests share."""
