"""Checkpoints: `save` and `load`. A file is safetensors, never pickle; see docs/checkpoints.md."""

from miniflow.serialization.checkpoint import add_safe_globals, load, safe_globals, save

__all__ = ["load", "save"]
