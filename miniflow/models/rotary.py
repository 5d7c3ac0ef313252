"""Rotary positions, plain or stretched over a longer context."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import miniflow as flow
from miniflow import Tensor
from miniflow.models.configs import DecoderConfig, RopeScaling

# Rotates queries or keys of shape [batch, time, heads, head size] by their positions.
Rotate = Callable[[Tensor], Tensor]


def rotations(
    config: DecoderConfig, layers: int, x: Tensor, positions: Tensor | None
) -> list[Rotate | None]:
    """The rotary function of each layer for the tokens `x`, or None for a layer without one.

    Layers with the same rotary settings share their cosine and sine tables.
    """
    c = config
    shared = functools.cache(functools.partial(_rotation, x, positions, c.head_size))

    def of_layer(layer: int) -> Rotate | None:
        if c.arch == "gpt2" or layer in c.unrotated_layers:
            return None
        if c.window_rope_base and layer in c.windowed_layers:
            return shared(c.window_rope_base, c.window_rope_scaling)
        return shared(c.rope_base, c.rope_scaling)

    return [of_layer(layer) for layer in range(layers)]


def _rotation(
    x: Tensor, positions: Tensor | None, size: int, base: float, scaling: RopeScaling | None
) -> Rotate:
    rotate = functools.partial(flow._C.fused_apply_rotary_emb, x_layout="BMHK", mode="plane")
    if scaling is None:
        ids = None if positions is None else positions.unsqueeze(1)
        return functools.partial(rotate, position_ids=ids, base=base)
    # The tables get one row for each token of this call. A row for every position in the context
    # could take gigabytes.
    if positions is None:
        positions, ids = flow.arange(x.shape[1], device=x.device), None
    else:
        ids = flow.arange(positions.numel(), device=x.device).view(len(positions), 1, -1)
    rates = flow.tensor(2 * frequencies(size, base, scaling), dtype=flow.float64, device=x.device)
    angles, wide = positions.reshape(-1, 1) * rates, flow.promote_types(x.dtype, flow.float32)
    cos, sin = ((table * scaling.gain).to(wide) for table in (angles.cos(), angles.sin()))
    return functools.partial(rotate, position_ids=ids, cos=cos, sin=sin)


def frequencies(size: int, base: float, scaling: RopeScaling) -> list[float]:
    """The angle from one position to the next, for each pair of a head's channels."""
    s, plain = scaling, [base ** (-2 * pair / size) for pair in range(size // 2)]
    if s.kind == "linear":
        slowed = [1.0] * len(plain)
    elif s.kind == "llama3":  # blends by the number of turns
        turns = [s.original_context * rate / math.tau for rate in plain]
        slowed = [1 - _ramp(count, s.slow_turns, s.fast_turns) for count in turns]
    else:  # yarn blends by the pair's index
        first, last = (
            size / 2 * math.log(s.original_context / (count * math.tau), base)
            for count in (s.fast_turns, s.slow_turns)
        )
        if s.whole_channels:
            first, last = math.floor(first), math.ceil(last)
        slowed = [_ramp(pair, max(first, 0), min(last, size - 1)) for pair in range(len(plain))]
    return [rate * (1 - share + share / s.factor) for rate, share in zip(plain, slowed)]


def _ramp(x: float, start: float, end: float) -> float:
    """0 up to `start`, and 1 from `end` on."""
    return float(x > start) if start == end else min(max((x - start) / (end - start), 0), 1)
