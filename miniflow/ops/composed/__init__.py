"""Functors that only call other functors, and so need no kernel and no gradient of their own."""
