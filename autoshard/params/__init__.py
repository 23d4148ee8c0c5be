"""A model's parameters on a mesh: their shards, their initialisation and their state dicts."""
