"""Recognises mixture-of-experts layers, so that they can run with expert parallelism."""
