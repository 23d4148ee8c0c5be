"""Traces one of a model's repeated blocks, and copies its graph for the others."""
