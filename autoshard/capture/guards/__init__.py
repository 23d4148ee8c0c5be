"""Finds the Python state that a trace reads and writes, so that a change causes a recompile."""
