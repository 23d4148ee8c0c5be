"""Runs a model's own Python on sharded weights, which are gathered when an op reads them."""
