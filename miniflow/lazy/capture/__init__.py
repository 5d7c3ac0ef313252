"""Records the ops of one call as a program. Start reading at tracer.py."""
