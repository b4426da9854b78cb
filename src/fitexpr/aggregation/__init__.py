"""Metrics by group: from input rows to mergeable states, and from states to result tables."""
