"""The fused ops. `miniflow._C` exports whatever each file here lists in `__all__`."""
