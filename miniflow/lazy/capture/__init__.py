"""Records the ops of one call as a program."""
