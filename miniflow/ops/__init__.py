"""The ops and their functors.

A file here defines a family of OpExprs. `fused/` has the fused ops, `composed/` the functors that
only call other functors, and `spelling/` the further names and syntax that PyTorch's users expect.
"""
