"""From logits to the next token."""

from __future__ import annotations

import math

import miniflow as flow
from miniflow import Tensor

_GREEDY_BELOW = 1e-6  # dividing by a smaller temperature could overflow
_LEAST_TOP_P = 1e-30  # above 0 in float32 too, so that the likeliest token always stays
NOT_FINITE = -1  # in place of a token: the host learns of bad logits without a read of its own


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 (greedy) or more, got {temperature}")
        if top_k is not None and top_k < 0:
            raise ValueError(f"top_k must be 0 (no filter) or more, got {top_k}")
        if top_p is not None and not 0 <= top_p <= 1:
            raise ValueError(f"top_p must be from 0 to 1, got {top_p}")
        self.temperature, self.top_k = temperature, top_k or None
        self.top_p = None if top_p is None else max(top_p, _LEAST_TOP_P)
        self.generator = None if seed is None else flow.Generator().manual_seed(seed)

    def __call__(self, logits: Tensor) -> Tensor:
        """One token for each row of [batch, vocabulary] logits, as [batch, 1]."""
        is_finite = logits.abs().amax(-1, keepdim=True) < math.inf
        if self.temperature < _GREEDY_BELOW:
            tokens = logits.argmax(-1, keepdim=True)
        else:
            tokens = self._draw(flow.where(is_finite, logits.float(), 0) / self.temperature)
        return flow.where(is_finite, tokens, NOT_FINITE)

    def _draw(self, logits: Tensor) -> Tensor:
        if self.top_k is None and self.top_p is None:
            return flow.multinomial(logits.softmax(-1), 1, generator=self.generator)
        vocab_size = logits.shape[-1]
        best, tokens = logits.topk(min(self.top_k or vocab_size, vocab_size))
        chances = best.softmax(-1)
        if self.top_p is not None:
            # A token stays while the likelier ones add up to less than top_p.
            chances = chances * (chances.cumsum(-1) - chances < self.top_p)
        return tokens.gather(-1, flow.multinomial(chances, 1, generator=self.generator))
