"""Passes that bucket and reorder a rank's collectives, and the simulation of the result."""
