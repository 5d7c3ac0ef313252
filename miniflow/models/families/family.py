"""The base class of checkpoint families, and helpers that map their tensors to ours.

In this package, "theirs" is a name in transformers, and "ours" is a name in miniflow.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from miniflow.models.files import Settings

# From their names to ours. Where several names mean the same, saving uses the first.
ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}
THEIR_ACTIVATIONS = {ours: theirs for theirs, ours in reversed(ACTIVATIONS.items())}
HEAD = "lm_head.weight"


class Size(NamedTuple):
    key: str  # the key in config.json that gives this size, for error messages
    value: int


class Stored(NamedTuple):
    """A tensor of the checkpoint, and the rows of our tensor that it fills."""

    theirs: str
    ours: str
    shape: tuple[Size, ...]  # in our layout, so reversed in the file if `transposed`
    first_row: int = 0
    transposed: bool = False

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.shape[0].value)


def layer(
    theirs: str, ours: str, *shape: Size, bias: bool = False, row: int = 0, transposed: bool = False
) -> Iterator[Stored]:
    """Map one layer's weight and, with `bias`, its bias."""
    yield Stored(f"{theirs}.weight", f"{ours}.weight", shape, row, transposed)
    if bias:
        yield Stored(f"{theirs}.bias", f"{ours}.bias", shape[:1], row)


def stacked(parts: dict[str, Size], ours: str, columns: Size, bias: bool) -> Iterator[Stored]:
    """Map several of their layers, which read the same input, to the rows of one of our layers."""
    row = 0
    for theirs, rows in parts.items():
        yield from layer(theirs, ours, rows, columns, bias=bias, row=row)
        row += rows.value


def under(theirs: str, ours: str, block: list[Stored]) -> Iterator[Stored]:
    """Prefix the names of a block's tensors with the block's own name on each side."""
    return (x._replace(theirs=theirs + x.theirs, ours=ours + x.ours) for x in block)


class Family:
    """Describes the checkpoints of one `model_type`: their config keys and their tensor names."""

    model_type: str
    architecture: str  # the class in transformers
    prefix = ""  # starts every tensor name but the head's; a checkpoint may leave it out
    ignored: str  # a regular expression for stored buffers and duplicates, which loading skips
    # (alias, key) pairs for config.json. If a file has both, the alias wins.
    aliases: tuple[tuple[str, str], ...] = ()

    def read(self, settings: Settings) -> Any:
        """Our config for the family's config.json."""
        raise NotImplementedError

    def write(self, config: Any) -> dict[str, Any]:
        """The family's own keys of config.json, for one of our configs."""
        raise NotImplementedError

    def tensors(self, config: Any) -> Iterator[Stored]:
        """Yield every tensor except the head's weight, starting with the token embedding."""
        raise NotImplementedError
