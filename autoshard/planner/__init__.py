"""Drives the stages: traces, solves, simulates the solution on one rank, and writes up the plan."""
