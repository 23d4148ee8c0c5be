"""Replaces patterns of torch calls by ops that trace faster or can be split in more ways."""
