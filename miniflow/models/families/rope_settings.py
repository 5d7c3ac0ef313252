"""Reads and writes the rotary settings of config.json, as transformers 4 and 5 name them."""

from __future__ import annotations

import math
from typing import Any

from miniflow.models.configs import ROPE_SCALINGS, RopeScaling
from miniflow.models.files import Settings

_NEEDS = {
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
    "yarn": [],
}


def read_rope(s: Settings, base: float, context: int) -> tuple[float, RopeScaling | None]:
    """The rotary base and scaling. As in transformers, `rope_scaling` hides `rope_parameters`."""
    rope = s.section("rope_scaling" if s.get("rope_scaling", None) else "rope_parameters")
    original = "original_max_position_embeddings"
    if s.get(original, None) is not None:
        rope.values = rope.values | {original: s.size(original, None)}
    return read_section(rope, s.positive("rope_theta", base), context)


def read_section(rope: Settings, base: float, context: int) -> tuple[float, RopeScaling | None]:
    rope.only("partial_rotary_factor", 1.0)
    for layer_type in ("full_attention", "sliding_attention"):
        rope.only(layer_type, None)
    base = rope.positive("rope_theta", base)
    key = "rope_type" if "rope_type" in rope.values else "type"
    kind = rope.choice(key, "default", {name: name for name in ("default", *ROPE_SCALINGS)})
    if kind == "default":
        return base, None
    if missing := [key for key in _NEEDS[kind] if rope.get(key, None) is None]:
        raise rope.error(missing[0], f"must be given for {kind}")
    if kind == "linear":
        return base, RopeScaling(kind=kind, factor=rope.positive("factor", None))
    original = rope.size("original_max_position_embeddings", context)
    if kind == "llama3":
        return base, RopeScaling(
            kind=kind,
            factor=rope.positive("factor", None),
            original_context=original,
            slow_turns=rope.positive("low_freq_factor", None),
            fast_turns=rope.positive("high_freq_factor", None),
        )
    if base <= 1:
        raise rope.error("rope_theta", "must be above 1 for yarn")
    factor = rope.positive("factor", context / original)
    return base, RopeScaling(
        kind=kind,
        factor=factor,
        original_context=original,
        slow_turns=rope.positive("beta_slow", 1),
        fast_turns=rope.positive("beta_fast", 32),
        gain=rope.positive("attention_factor", _yarn_gain(rope, factor)),
        whole_channels=rope.flag("truncate", True),
    )


def _yarn_gain(rope: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if not (rope.get("mscale", 0) and rope.get("mscale_all_dim", 0)):
        return 1 + growth
    above, below = (1 + growth * rope.positive(key, None) for key in ("mscale", "mscale_all_dim"))
    return above / below


def write_scaling(scaling: RopeScaling | None) -> dict[str, Any] | None:
    if (s := scaling) is None:
        return None
    section = {"rope_type": s.kind, "factor": float(s.factor)}
    slow, fast = float(s.slow_turns), float(s.fast_turns)
    if s.kind != "linear":
        section["original_max_position_embeddings"] = s.original_context
    if s.kind == "llama3":
        section |= {"low_freq_factor": slow, "high_freq_factor": fast}
    if s.kind == "yarn":
        section |= {"beta_slow": slow, "beta_fast": fast, "attention_factor": float(s.gain)}
        section |= {"truncate": s.whole_channels}
    return section
