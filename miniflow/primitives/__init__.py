"""Primitives: the planners that ops share, such as elementwise, reduce, gemm and attention.

A primitive takes a `Plan` and some `Buffer`s, picks kernels for the plan's device, and adds their
steps to the plan. It runs nothing itself.
"""
