"""Chooses the next token from the logits."""

from __future__ import annotations

import copy
import math
from typing import Any

import miniflow as flow
from miniflow import Tensor

_GREEDY_BELOW = 1e-6  # dividing by a smaller temperature could overflow
_LEAST_TOP_P = 1e-30  # above 0 in float32 too, so that the likeliest token always stays
# Returned in place of a token when the logits are not finite. The host reads the tokens anyway, so
# it learns of the failure without a further wait for the device.
NOT_FINITE = -1


class Sampler:
    """Picks tokens: greedily, or at random with a temperature and top-k and top-p filters."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 (greedy) or more, got {temperature}")
        if top_k is not None and top_k < 0:
            raise ValueError(f"top_k must be 0 (no filter) or more, got {top_k}")
        if top_p is not None and not 0 <= top_p <= 1:
            raise ValueError(f"top_p must be from 0 to 1, got {top_p}")
        self.is_greedy, self.top_k = temperature < _GREEDY_BELOW, top_k or None
        # These are numbers, except in the copy that `resident` makes, where they are 0-d tensors.
        self.temperature: Any = temperature
        self.top_p: Any = None if top_p is None else max(top_p, _LEAST_TOP_P)
        self.generator = None if seed is None else flow.Generator().manual_seed(seed)

    @property
    def kind(self) -> object:
        """A key that is equal for samplers that run the same ops, and so can share a trace."""
        return self.is_greedy or (self.top_k, self.top_p is None, self.generator is None)

    def resident(self, device: flow.device) -> Sampler:
        """A copy for a graph to keep. Its settings are tensors, which change without retracing."""
        other = copy.copy(self)
        other.temperature = flow.ones((), dtype=flow.float32, device=device)
        other.top_p = self.top_p and flow.ones_like(other.temperature)
        other.generator = self.generator and flow.Generator()
        return other

    def take_over(self, wanted: Sampler) -> None:
        """Load this resident sampler with the settings and the random state of `wanted`."""
        if self.is_greedy:
            return
        self.temperature.fill_(wanted.temperature)
        if wanted.top_p:
            self.top_p.fill_(wanted.top_p)
        if self.generator and wanted.generator:
            wanted.generator = self.generator.set_state(wanted.generator.get_state())

    def __call__(self, logits: Tensor) -> Tensor:
        """One token for each row of [batch, vocabulary] logits, as [batch, 1]."""
        is_finite = logits.abs().amax(-1, keepdim=True) < math.inf
        if self.is_greedy:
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
