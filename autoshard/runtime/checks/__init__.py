"""Checks that the ranks make the same calls, and that what they replicate is equal."""
