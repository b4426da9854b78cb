"""Key encoding, group codes, and sorting rows by group."""
