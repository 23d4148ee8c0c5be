"""The cache on disk, from which a later launch takes its plans and its compiled code."""
