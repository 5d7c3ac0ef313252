"""The ops and their functors.

An op is a subclass of OpExpr: it infers its outputs, plans its kernels and defines its gradient. A
functor is the plain function that users call, such as `matmul`: it reads the arguments and applies
ops. An op's docstring names its operands (tensors, numbers or None) in order, and `miniflow ops
NAME` prints it.

Each file here defines a family of ops. `fused/` has the fused ops, `composed/` the functors that
only call other functors, and `spelling/` the further names and syntax that PyTorch's users expect.
"""
