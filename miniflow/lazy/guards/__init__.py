"""Finds the Python state that a trace depends on, and checks it before each replay.

A replay runs no Python, so it would miss a changed attribute, global or learning rate. During the
trace, spies.py reports what the code uses, and watch.py records the old values. Before a replay,
signature.py checks the arguments, and snapshot.py checks that the recorded state is unchanged.
"""
