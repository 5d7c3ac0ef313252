"""What describes a family of checkpoints: how it spells our config and our tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from miniflow.models.files import Settings

# Theirs to ours. On writing, the first spelling is used.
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
    key: str  # of config.json, for error messages
    value: int


class Stored(NamedTuple):
    """A tensor of the checkpoint, and the rows of our tensor that it fills."""

    theirs: str
    ours: str
    shape: tuple[Size, ...]  # as we hold it
    first_row: int = 0
    transposed: bool = False

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.shape[0].value)


def layer(
    theirs: str, ours: str, *shape: Size, bias: bool = False, row: int = 0, transposed: bool = False
) -> Iterator[Stored]:
    yield Stored(f"{theirs}.weight", f"{ours}.weight", shape, row, transposed)
    if bias:
        yield Stored(f"{theirs}.bias", f"{ours}.bias", shape[:1], row)


def stacked(parts: dict[str, Size], ours: str, columns: Size, bias: bool) -> Iterator[Stored]:
    """Layers that read the same input are one layer here."""
    row = 0
    for theirs, rows in parts.items():
        yield from layer(theirs, ours, rows, columns, bias=bias, row=row)
        row += rows.value


def under(theirs: str, ours: str, block: list[Stored]) -> Iterator[Stored]:
    return (x._replace(theirs=theirs + x.theirs, ours=ours + x.ours) for x in block)


class Family:
    model_type: str
    architecture: str  # the class in transformers
    prefix = ""  # of all names but the head's; a checkpoint may leave it out
    ignored: str  # a pattern for stored buffers and copies
    aliases: tuple[tuple[str, str], ...] = ()  # other names for keys, which win over the usual ones

    def read(self, settings: Settings) -> Any:
        raise NotImplementedError

    def write(self, config: Any) -> dict[str, Any]:
        raise NotImplementedError

    def tensors(self, config: Any) -> Iterator[Stored]:
        """All but the head, and the token embedding first."""
        raise NotImplementedError
