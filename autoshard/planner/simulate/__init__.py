"""Predicts the time and the memory of a stage, a rank and a pipeline."""
