"""DLPack, under PyTorch's other name for it."""

from miniflow.interop import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
