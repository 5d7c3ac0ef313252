"""Planners that ops share: elementwise, copy, reduce and gemm."""
