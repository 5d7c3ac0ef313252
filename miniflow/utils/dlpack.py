"""`from_dlpack` and `to_dlpack`, at the path where `torch.utils.dlpack` has them."""

from miniflow.interop import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
