"""Communication outside the compiled graphs: process groups, sends between stages, and object collectives."""
