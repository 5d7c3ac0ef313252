"""Passes, which optimize the whole traced program. lazy/pipeline.py gives their order.

A pass is a file with a function `run(program)` that edits the program in place. To replace a value,
a pass sets the value's `successor`, and leaves the unused instructions to dead_code.py. That pass
and common_subexpressions.py are good ones to read first.

The passes share some words. A *window* (`Ref`) is a view of a value: a shape, strides and an
offset. A *root* is a value that is visible after the replay, as a result or as state. A *temporary*
is a value in the arena, and any other value has a *home*, such as a weight's storage. A *boundary*
is the instruction at which a replay pauses, between a compiled forward and its backward.

nest.py, merging.py, fused_product.py and windows.py are not passes, but serve them.
"""
