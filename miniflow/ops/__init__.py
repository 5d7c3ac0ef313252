"""The ops and their functors, a family to a file."""
