"""The fused ops, one to a file. `miniflow._C` finds them here by itself."""
