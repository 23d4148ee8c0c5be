"""Writes up the result of a search as a `Plan`."""
