"""The key-value cache, which holds attention's keys and values for the tokens seen so far."""

from __future__ import annotations

import functools
from typing import Any

import miniflow as flow
from miniflow import Tensor
from miniflow.models.layers import Attend


class Cache:
    """Keys and values for `capacity` tokens of each sequence, allocated once and written in place.

    Positions and lengths are tensors, so no shape changes from one token to the next, and one graph
    serves every step of decoding.
    """

    def __init__(
        self, layers: int, batch: int, capacity: int, heads: int, head_size: int, like: Tensor
    ) -> None:
        shape = (batch * capacity, heads, head_size)
        self.keys = [like.new_zeros(shape) for _ in range(layers)]
        self.values = [like.new_zeros(shape) for _ in range(layers)]
        self.capacity = capacity
        self.sequences = flow.arange(batch + 1, dtype=flow.int32, device=like.device)
        self.starts = self.sequences * capacity  # each sequence's first row

    def at(self, positions: Tensor) -> list[Attend]:
        """An attention function for each layer, for new tokens at the [batch, time] `positions`.

        Each function stores the new keys and values, and then attends causally to the cache.
        Entries after a sequence's last position, including padding, are never read.
        """
        rows, lengths = self.rows(positions), (positions[:, -1] + 1).int()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            self.write(layer, rows, k, v)
            return self.read(
                layer, lengths, q, attn_mask_type="causal_from_bottom_right", **options
            )

        return [functools.partial(attend, layer) for layer in range(len(self.keys))]

    def rows(self, positions: Tensor) -> Tensor:
        """The flat cache rows of the tokens at the [batch, time] `positions`."""
        return (self.starts[:-1, None] + positions).flatten()

    def write(self, layer: int, rows: Tensor, k: Tensor, v: Tensor) -> None:
        """Store one layer's new keys and values in the given rows."""
        for stored, new in ((self.keys[layer], k), (self.values[layer], v)):
            stored.index_copy_(0, rows, new.flatten(0, 1).to(stored.dtype))

    def read(self, layer: int, lengths: Tensor, q: Tensor, **options: Any) -> Tensor:
        """Attend to the first `lengths` tokens of each sequence."""
        batch, time = q.shape[:2]
        y = flow._C.fused_multi_head_attention_inference_v2(
            query=q.flatten(0, 1),
            query_layout="(BM)HK",
            query_seq_start=self.sequences * time,
            query_max_seq_len=time,
            key=self.keys[layer],
            key_layout="(BM)HK",
            key_seq_start=self.starts,
            key_seq_len=lengths,
            key_max_seq_len=self.capacity,
            value=self.values[layer],
            value_layout="(BM)HK",
            output_layout="(BM)(HK)",
            **options,
        )
        return y.view(batch, time, -1)
