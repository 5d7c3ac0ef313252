"""Lazy mode: trace a function once, optimize the recorded ops, and replay them without Python.

Start reading at function.py. ir.py defines the program, which goes through these stages in order:

    capture/   records the ops of one call as a program
    guards/    finds the Python state that the trace depends on, to check it before each replay
    patterns/  replaces plain forward code by fused ops, before it is differentiated
    passes/    optimizes the whole program, forward and backward together
    replay/    lays the program's values out in one block of memory, the arena, and runs it
"""
