"""The tables that the models with rotary embeddings share."""

from typing import Any

import numpy as np


def rotary_angles(context: int, size: int) -> np.ndarray:
    """The angle for each position and each pair of channels, shaped [position, pair]."""
    return np.outer(np.arange(context), 1e4 ** (-np.arange(0, size, 2) / size))


def add_rotary_tables(fw: Any, model: Any, angles: np.ndarray) -> None:
    model.register_buffer("cos", fw.tensor(np.cos(angles).astype(np.float32)))
    model.register_buffer("sin", fw.tensor(np.sin(angles).astype(np.float32)))
