"""Traces a long Python loop as one op, so that neither tracing nor planning pays for each iteration.

`recorder` puts off the torch calls of a loop and notes them on a `tape`. `rolling` finds the iterations there that
repeat one body, and `rolled` puts one op into the trace for them. `lowering` traces that body once, with its gradient.
"""
