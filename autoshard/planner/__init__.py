"""Drives the stages: traces, solves, tries the solution on a simulated rank, and writes up the plan."""
