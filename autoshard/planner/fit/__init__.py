"""Fits a set of placements into a memory budget, by activation checkpointing and by hoisting less."""
