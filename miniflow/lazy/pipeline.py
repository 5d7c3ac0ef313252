"""The passes, in order, and the switches that turn them off."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from miniflow.base.errors import require
from miniflow.lazy.ir import Program
from miniflow.lazy.passes import (
    accumulation,
    channels_last,
    common_subexpressions,
    concatenations,
    constant_folding,
    copies,
    dead_code,
    elementwise_fusion,
    grouped_gradients,
    narrow_gradients,
    packed_outputs,
    padded_rows,
    product_fusion,
    recomputation,
    rematerialization,
    running_statistics,
    safe_writes,
    slices,
    weight_shadows,
)
from miniflow.lazy.patterns import (
    activations,
    attention,
    batch_norm,
    cross_entropy,
    grouped_queries,
    norms,
    rotary,
    shared_products,
)
from miniflow.lazy.patterns.rewriter import Rewriter, Rule
from miniflow.lazy.printing import printed
from miniflow.lazy.verify import verify

# Patterns run on the forward ops, before those are differentiated. Afterwards the backward ops
# would read a pattern's intermediates, and the gradient would be that of the slow, unfused code.
PATTERNS: dict[str, list[Rule]] = {
    "user_patterns": [],  # filled by miniflow.extension.pattern
    "activations": [activations.tanh_gelu, activations.sigmoid_times_itself, activations.gated],
    "rotary": [rotary.full_width, rotary.half_width, rotary.few_tokens],
    "attention": [attention.plain_attention, grouped_queries.repeated_heads],
    "cross_entropy": [cross_entropy.gathered_log_softmax],
    "norms": [norms.plain_norm, norms.affine],
    "shared_products": [shared_products.shared_operand],
    "batch_norm": [batch_norm.residual, batch_norm.relu],
}

# The user's passes, by name. miniflow.extension.compiler_pass adds to them, and they run first.
USER_PASSES: dict[str, Callable[[Program], None]] = {}

# Passes run on the whole step. A pass without a name is always on, since the result depends on it.
PASSES: list[tuple[str | None, Callable[[Program], None]]] = [
    ("copies", copies.run),
    ("concatenations", concatenations.run),
    ("slices", slices.run),
    ("common_subexpressions", common_subexpressions.run),
    ("constant_folding", constant_folding.run),
    ("narrow_gradients", narrow_gradients.run),
    ("weight_shadows", weight_shadows.run),
    ("recomputation", recomputation.run),
    ("running_statistics", running_statistics.run),
    ("accumulation", accumulation.run),
    ("channels_last", channels_last.run),
    ("rematerialization", rematerialization.run),
    ("grouped_gradients", grouped_gradients.run),
    ("elementwise_fusion", elementwise_fusion.run),
    ("padded_rows", padded_rows.run),
    ("packed_outputs", packed_outputs.run),
    ("product_fusion", product_fusion.run),
    (None, safe_writes.run),
]

SWITCHES = (
    *PATTERNS,
    "dead_code",
    *(name for name, _ in PASSES if name),
    "memory_reuse",
    "overlap",
    "autotune",
)


# Other names that `enable_passes` accepts, each with the pass that does that work.
_ALIASES = {
    "residual_norm": "elementwise_fusion",
    "loss_with_gradient": "elementwise_fusion",
    "narrow_norm": "narrow_gradients",
}


def checked_switches(names: Iterable[str]) -> set[str]:
    chosen, known = {_ALIASES.get(name, name) for name in names}, [*USER_PASSES, *SWITCHES]
    unknown = sorted(chosen - set(known))
    require(not unknown, f"the passes are {', '.join(known)}; got {unknown}")
    return chosen


def _disabled_by_environment() -> set[str]:
    return checked_switches(os.environ.get("MINIFLOW_DISABLE_PASSES", "").replace(",", " ").split())


@dataclass
class Options:
    disabled: set[str] = field(default_factory=_disabled_by_environment)
    verbosity: int = -1
    on_stage: Callable[[str, Program], None] | None = None  # sees the program after each pass

    def after(self, stage: str, program: Program) -> None:
        """Verify, print or show the program after a stage, as far as the options ask for it."""
        if os.environ.get("MINIFLOW_VERIFY"):
            verify(program, stage)
        if self.verbosity >= 1:
            print(f"  {stage}: {len(program.instructions)} ops")
        if self.verbosity >= 3:
            print(printed(program))
        if self.on_stage:
            self.on_stage(stage, program)


def find_patterns(rewriter: Rewriter, options: Options) -> None:
    program = rewriter.tracer.program
    program.refresh(rewriter.first)
    options.after("traced", program)
    for name, rules in PATTERNS.items():
        if rules and name not in options.disabled:
            for rule in rules:
                rewriter.apply(rule)
            program.refresh(rewriter.first)
            options.after(name, program)


def optimize(program: Program, options: Options) -> None:
    def tidy() -> None:
        program.refresh()
        if "dead_code" not in options.disabled:
            dead_code.run(program)

    tidy()
    options.after("dead_code", program)
    for name, run in [*USER_PASSES.items(), *PASSES]:
        if name not in options.disabled:
            run(program)
            tidy()
            if name:
                options.after(name, program)
    options.after("final", program)
