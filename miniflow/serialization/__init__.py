"""Checkpoints: `save` and `load`. We write safetensors, and also read what `torch.save` writes."""

from miniflow.serialization.checkpoint import add_safe_globals, load, safe_globals, save

__all__ = ["load", "save"]
