"""One call of attention, in the form that every device's kernels take."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError
from miniflow.base.meta import Meta
from miniflow.primitives.attention.block_map import map_fields
from miniflow.primitives.attention.fields import by_head_fields, tensor_fields
from miniflow.primitives.elementwise import fill
from miniflow.runtime.backend import backend_of
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import instance_name, kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.faults import fault
from miniflow.runtime.params import Params, layout
from miniflow.runtime.plan import Plan, ceil_div, round_up

MASK_TYPES = ("none", "causal_from_top_left", "causal_from_bottom_right")


def widest_head(query: Meta) -> int:
    """The largest head size that has kernels. On a GPU, 64 rows must fit in shared memory."""
    size, gpu = 256, backend_of(query.device).gpu
    while gpu and 64 * size * query.dtype.itemsize >= gpu.shared_bytes:
        size //= 2
    return size


_BAD_START = (
    "attention: sequence starts must rise, stay within the rows, and be no further apart than the "
    "maximum length; those of sequence {value} do not"
)
_BAD_LENGTH = "attention: a key length must be from 0 to the sequence's keys, got {value}"


class Problem(NamedTuple):
    """The buffers, numbers and sizes of one call of attention.

    csrc/common/attention.h explains the fields. No size is zero, except perhaps the head size and,
    when sequences are packed, `queries` and `keys`.
    """

    q: Buffer  # [batch, row, head, column], as are k, v and out
    k: Buffer
    v: Buffer
    bias: Buffer | None  # [batch, head, query, key], where any size may be 1
    sinks: Buffer | None  # [1, head, 1, 1]
    block_kinds: Buffer | None  # with block_bits, the block map of the bias
    block_bits: Buffer | None
    query_starts: Buffer | None
    key_starts: Buffer | None
    key_lengths: Buffer | None
    scale: Buffer
    cap: Buffer | None
    diagonal_offset: Buffer
    window: Buffer | None
    dropout_key: Buffer | None  # None without dropout
    dropout_p: Buffer | None
    out: Buffer
    lse: Buffer  # [batch, head, row, part]
    mask_type: str
    batch: int
    queries: int  # the most queries in any sequence
    keys: int

    @property
    def columns(self) -> int:
        """The power of two that CUDA kernels pad both head sizes to."""
        return 1 << (max(self.q.shape[3], self.v.shape[3], 32) - 1).bit_length()

    @property
    def added_bias(self) -> Buffer | None:
        """The bias, unless it is a boolean mask, for which the kernels need only the block map."""
        return self.bias if self.bias and self.bias.dtype is not dtypes.bool_ else None

    @property
    def scoring(self) -> str:
        """The instance of the C++ template `Scoring`, which holds a CUDA kernel's options."""
        bias = self.bias.dtype if self.bias else "void"
        return instance_name("Scoring", self.q.dtype, bias, bool(self.cap), bool(self.dropout_key))

    def clear_unused_rows(self, plan: Plan) -> None:
        """Fill the outputs beforehand, for kernels that skip the rows outside every sequence."""
        if self.query_starts:
            fill(plan, self.out, 0)
            fill(plan, self.lse, -math.inf)

    def fields(self) -> dict[str, Any]:
        """The fields of the C++ struct `AttentionParams`."""
        return {
            **{name: tensor_fields(getattr(self, name)) for name in ("q", "k", "v", "out")},
            "lse": by_head_fields(self.lse),
            "bias": by_head_fields(self.added_bias),
            "mask": self.block_kinds and map_fields(self.block_kinds, self.block_bits),
            "sinks": by_head_fields(self.sinks),
            "dtype": self.q.dtype._code,
            "bias_dtype": self.bias and self.bias.dtype._code,
            "batch": self.batch,
            "heads": self.q.shape[2],
            "key_heads": self.k.shape[2],
            "queries": self.queries,
            "keys": self.keys,
            "head_size": self.q.shape[3],
            "value_size": self.v.shape[3],
            "query_starts": self.query_starts,
            "key_starts": self.key_starts,
            "key_lengths": self.key_lengths,
            "query_rows": self.q.shape[1],
            "key_rows": self.k.shape[1],
            "mask_type": MASK_TYPES.index(self.mask_type),
            "diagonal_offset": self.diagonal_offset,
            "window": self.window,
            "scale": self.scale,
            "cap": self.cap,
            "dropout_p": self.dropout_p,
            "dropout_key": self.dropout_key,
            "bad_start": fault(_BAD_START, ArgumentError),
            "bad_length": fault(_BAD_LENGTH, ArgumentError),
        }


class Gradients(NamedTuple):
    dout: Buffer
    dq: Buffer
    dk: Buffer
    dv: Buffer
    dbias: Buffer | None  # shaped as the bias, in the compute type, and zero to begin with
    dsinks: Buffer | None  # [batch, head, row, 1]

    def fields(self, problem: Problem) -> dict[str, Any]:
        """The fields of the C++ struct `AttentionGradParams`."""
        tensors = {name: tensor_fields(getattr(self, name)) for name in ("dout", "dq", "dk", "dv")}
        by_head = {name: by_head_fields(getattr(self, name)) for name in ("dbias", "dsinks")}
        return {"forward": problem.fields(), **tensors, **by_head}


def gradient_params(
    plan: Plan, problem: Problem, gradients: Gradients, rows: int, spread: int = 1
) -> Params:
    """The parameters of both CUDA backward kernels. The first takes `rows` queries at a time."""
    shape = (problem.batch, problem.q.shape[2], round_up(problem.queries, rows))
    return Params(
        "FlashGradParams",
        gradients=gradients.fields(problem),
        shifts=plan.scratch(shape, problem.lse.dtype),
        deltas=plan.scratch(shape, problem.lse.dtype),
        factors=problem.added_bias and plan.scratch(shape, problem.lse.dtype),
        padded_queries=shape[2],
        spread=spread,
    )


def dropout_factors(plan: Plan, factors: Buffer, key: Buffer, p: Buffer) -> None:
    """Write the factor that dropout multiplies each [batch, head, query, key] probability by."""
    fields: dict[str, Any] = {field.name: None for field in layout("AttentionParams")[1]}
    fields |= zip(("batch", "heads", "queries", "keys"), factors.shape)
    fields |= {"out": by_head_fields(factors), "dtype": factors.dtype._code}
    params = Params("AttentionParams", **fields | {"dropout_key": key, "dropout_p": p})
    if plan.is_cuda:
        function = kernel("attention/dropout_factors.cu", "dropout_factors", factors.dtype)
        plan.add(KernelStep(function, params, ceil_div(factors.meta.numel, 256), 256))
    else:
        plan.add(CpuStep("attention_dropout_factors", params))
