"""The graph that makes one more token for each sequence, and what it keeps between tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import miniflow as flow
from miniflow import Tensor, nn
from miniflow.models.sampling import Sampler

if TYPE_CHECKING:
    from miniflow.models.language_model import LanguageModel

# A prompt this short takes longer to launch than to run, so it is padded to one of these.
_PROMPT_LENGTHS = (16, 64, 256)


class _ModelGraph(nn.Graph):
    """Replays a function that calls the model's methods. It holds the model, to see it change."""

    def __init__(self, model: LanguageModel, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def build(self, *arguments: Any) -> Tensor:
        return self.function(*arguments)


class DecodeStep:
    """Owns a cache. The last token and its position stay on the device, and so does sampling."""

    def __init__(self, model: LanguageModel, batch: int, capacity: int) -> None:
        cache, device = model._new_cache(batch, capacity), model.head.weight.device
        tokens, positions = (
            flow.zeros(batch, 1, dtype=flow.int64, device=device) for _ in range(2)
        )

        def decode(sample: Sampler) -> Tensor:
            # The host, which runs ahead, has yet to see a NOT_FINITE.
            features = model._cached_features(tokens.clamp(min=0), positions, cache)
            positions.add_(1)
            return tokens.copy_(sample(model.head(features[:, 0])))

        def read(ids: Tensor, lengths: Tensor, first: Tensor) -> Tensor:
            places = first + flow.arange(ids.shape[1], device=device).expand(batch, -1)
            features = model._cached_features(ids, places, cache)
            positions.copy_(first + lengths[:, None])
            return model.head(features[flow.arange(batch, device=device), lengths - 1])

        self.cache, self.capacity, self._tokens = cache, capacity, tokens
        self._decode, self._read = _ModelGraph(model, decode), _ModelGraph(model, read)
        self._has_read = False
        self._samplers: dict[object, Sampler] = {}

    def read(self, ids: Tensor, lengths: Tensor, first: int) -> Tensor:
        """Put padded rows of tokens into the cache from position `first`. Gives their next logits.

        The first call is eager, since a graph pays only if it is used again.
        """
        time, start = ids.shape[1], flow.tensor(first, device=ids.device)
        padded = next((n for n in _PROMPT_LENGTHS if time <= n <= self.capacity - first), None)
        is_used_again, self._has_read = self._has_read, True
        if is_used_again and padded and ids.is_cuda:
            return self._read(nn.functional.pad(ids, (0, padded - time)), lengths, start)
        return self._read.build(ids, lengths, start)

    def draw(self, logits: Tensor, wanted: Sampler) -> Iterator[Tensor]:
        """Each next token, as [batch, 1]. A sampler of a kind that it knows needs no new trace."""
        if wanted.kind not in self._samplers:
            self._samplers[wanted.kind] = wanted.resident(logits.device)
        sample = self._samplers[wanted.kind]
        sample.take_over(wanted)
        yield self._tokens.copy_(sample(logits)).clone()
        while True:
            yield self._decode(sample)
