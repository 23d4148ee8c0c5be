"""Turns an unchanged model and example inputs into a `JointGraph` on the global batch."""
