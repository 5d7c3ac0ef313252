"""The short-time Fourier transform that speech models use, computed as a matrix product."""

from __future__ import annotations

import math
from typing import Any

import miniflow as flow
from miniflow import Tensor
from miniflow.base.errors import require

__all__ = ["hann_window", "stft"]

_LONGEST_FRAME = 8192  # the transform's matrix grows with the square of the frame length


def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """A Hann (raised cosine) window of `window_length` points."""
    ones = flow.ones(window_length, **options)
    if window_length <= 1:
        return ones
    steps = flow.arange(window_length, dtype=flow.float64, device=ones.device)
    return ones * (steps * math.pi / (window_length - (not periodic))).sin().square().to(ones.dtype)


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Tensor:
    """The short-time Fourier transform of `input`, shaped (..., frequencies, frames)."""
    is_real = input.dtype in (flow.float32, flow.float64) and input.ndim in (1, 2)
    require(is_real, f"stft: expected float32 or float64 of 1 or 2 dims, got {input._meta}")
    require(return_complex is not None, "stft: pass return_complex=True or return_complex=False")
    width = win_length or n_fft
    is_valid = 0 < width <= n_fft <= _LONGEST_FRAME
    require(is_valid, f"stft: expected 0 < win_length <= n_fft <= {_LONGEST_FRAME}")
    window = input.new_ones(width) if window is None else window
    require(window.shape == (width,), f"stft: expected a window of {width}, got {window._meta}")
    pad, before = flow.nn.functional.pad, (n_fft - width) // 2
    window = pad(window, (before, n_fft - width - before)) / (math.sqrt(n_fft) if normalized else 1)
    if center:
        input = pad(input.unsqueeze(-2), (n_fft // 2, n_fft // 2), pad_mode).squeeze(-2)
    frames = input.unfold(-1, n_fft, hop_length or n_fft // 4) * window

    times = flow.arange(n_fft, device=input.device)
    frequencies = times if onesided is False else times[: n_fft // 2 + 1]
    angles = (flow.outer(times, frequencies) % n_fft).double() * (-math.tau / n_fft)
    waves = flow.stack([angles.cos(), angles.sin()], -1).flatten(1)
    pairs = (frames.double() @ waves).to(input.dtype).unflatten(-1, (-1, 2)).transpose(-3, -2)
    return flow.view_as_complex(pairs) if return_complex else pairs
