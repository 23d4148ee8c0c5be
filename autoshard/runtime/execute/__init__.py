"""Runs a plan's compiled graphs, under autograd or under a pipeline schedule."""
