"""One step of decoding, as a graph that produces the next token of each sequence."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import miniflow as flow
from miniflow import Tensor, nn
from miniflow.models.sampling import Sampler

if TYPE_CHECKING:
    from miniflow.models.language_model import LanguageModel

# Launching the kernels for a short prompt takes longer than running them, so such a prompt runs as
# a graph. It is padded to one of these lengths, to keep the number of traces small.
_PROMPT_LENGTHS = (16, 64, 256)
# The host launches so many steps at a time, and so many ahead of the token that it reads, so that a
# GPU is never idle.
STEPS_AHEAD = {"cpu": 0, "cuda": 4}


class _FunctionGraph(nn.Graph):
    """Runs a function as a graph. Its few shapes all recur, so each is traced on first use."""

    @nn.Graph.with_dynamic_input_shape(size=8)
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def build(self, *arguments: Any) -> Tensor:
        return self.function(*arguments)

    def repeat(self, count: int, *arguments: Any) -> list[Tensor]:
        """Like `count` calls, but with less work for the host."""
        return self._function.repeat(count, *arguments)


class DecodeStep:
    """A key-value cache, with the graphs that read a prompt into it and decode from it.

    The last token and its position stay on the device, and sampling runs there too.
    """

    def __init__(self, model: LanguageModel, batch: int, capacity: int) -> None:
        cache, device = model._new_cache(batch, capacity), model.head.weight.device
        tokens, positions = (
            flow.zeros(batch, 1, dtype=flow.int64, device=device) for _ in range(2)
        )

        def decode(sample: Sampler) -> Tensor:
            # The last token may be NOT_FINITE (-1), which the host has not seen yet because it runs
            # ahead of the device. Clamping keeps the embedding lookup in range.
            features = model._cached_features(tokens.clamp(min=0), positions, cache)
            positions.add_(1)
            return tokens.copy_(sample(model.head(features[:, 0])))

        def read(ids: Tensor, lengths: Tensor, first: Tensor) -> Tensor:
            places = first + flow.arange(ids.shape[1], device=device).expand(batch, -1)
            features = model._cached_features(ids, places, cache)
            positions.copy_(first + lengths[:, None])
            return model.head(features[flow.arange(batch, device=device), lengths - 1])

        self.cache, self.capacity, self._tokens = cache, capacity, tokens
        self._decode, self._read = _FunctionGraph(decode), _FunctionGraph(read)
        self._has_read = False
        self._samplers: dict[object, Sampler] = {}

    def read(self, ids: Tensor, lengths: Tensor, first: int) -> Tensor:
        """Run padded rows of tokens into the cache from position `first`. Return the next logits.

        The first call is eager, because tracing a graph pays off only if the graph is used again.
        """
        time, start = ids.shape[1], flow.tensor(first, device=ids.device)
        padded = next((n for n in _PROMPT_LENGTHS if time <= n <= self.capacity - first), None)
        is_used_again, self._has_read = self._has_read, True
        if is_used_again and padded and ids.is_cuda:
            return self._read(nn.functional.pad(ids, (0, padded - time)), lengths, start)
        return self._read.build(ids, lengths, start)

    def draw(self, logits: Tensor, wanted: Sampler, count: int) -> Iterator[Tensor]:
        """Yield the next `count` tokens, each as [batch, 1]. The first is sampled from `logits`.

        Samplers of the same `kind` share a trace, so a new temperature needs no new trace.
        """
        if wanted.kind not in self._samplers:
            self._samplers[wanted.kind] = wanted.resident(logits.device)
        sample = self._samplers[wanted.kind]
        sample.take_over(wanted)
        yield self._tokens.copy_(sample(logits)).clone()
        burst = max(STEPS_AHEAD[logits.device.type], 1)
        for made in range(1, count, burst):
            yield from self._decode.repeat(min(burst, count - made), sample)
