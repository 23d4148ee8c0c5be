"""Ties what happens inside a compiled graph to the user's code: errors, NaNs and profiler spans."""
