"""Checkpoints: `save` writes safetensors files, and `load` also reads files from `torch.save`."""

from miniflow.serialization.checkpoint import add_safe_globals, load, safe_globals, save

__all__ = ["load", "save"]
