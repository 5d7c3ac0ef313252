"""Formulas: expressions that say how to compute one element, from which kernels are made.

Read `expr` (the language) and `rows` (its reductions) first, then `loop` and `space` (what a kernel
iterates over). `cpu` assembles formulas for an interpreter, `cuda` generates a kernel's source, and
`derivatives` gives their gradients.
"""
