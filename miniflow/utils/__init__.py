"""Data loading and activation checkpointing."""

from miniflow.utils import checkpoint, data, dlpack
