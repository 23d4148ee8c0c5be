"""Finds the structure of attention masks, so that attention can run on a faster kernel."""
