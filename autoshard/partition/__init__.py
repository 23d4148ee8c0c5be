"""Cuts a traced call into microbatches, and its graph into pipeline stages."""
