"""Collectives between CPU ranks on one host, over Unix sockets."""
