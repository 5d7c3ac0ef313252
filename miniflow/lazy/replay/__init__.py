"""Lays a finished program out in one block of memory, the arena, and runs it.

executable.py handles one call, executor.py launches the kernels, and memory.py plans the arena.
"""
