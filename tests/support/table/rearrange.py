"""Moving, repeating and padding dims, diagonals, and new tensors."""

import numpy as np

from table import case
from table.arithmetic import function, method

# These only move elements, by the copies that table/views.py runs in every dtype.
FEW = ("float64",)


def small(draw, ndim=3, least=0):
    return draw.values([draw.integer(least, 5) if draw.number else 4 for _ in range(ndim)])


def two_axes(draw):
    return draw.rng.permutation(3)[:2].tolist()


def counts(draw):
    return [draw.integer(0, 3) for _ in range(draw.integer(2, 3))]


def unfolded(draw):
    x = small(draw, least=3)
    return [x, draw.axis(3), draw.integer(1, 3), draw.integer(1, 3)]


def windows(x, axis, size, step):
    every = np.lib.stride_tricks.sliding_window_view(x, size, axis)
    return every.take(range(0, every.shape[axis % x.ndim], step), axis % x.ndim)


def diagonal_of(draw):
    return [small(draw), draw.integer(-3, 3), *two_axes(draw)]


def triangle(draw):
    return [small(draw, draw.integer(2, 3)), draw.integer(-3, 3)]


for name, reference, inputs in [
    ("movedim", np.moveaxis, lambda draw: [small(draw), two_axes(draw), two_axes(draw)]),
    ("swapaxes", np.swapaxes, lambda draw: [small(draw), *two_axes(draw)]),
    ("flip", np.flip, lambda draw: [small(draw), two_axes(draw)]),
    ("fliplr", np.fliplr, lambda draw: [small(draw)]),
    ("flipud", np.flipud, lambda draw: [small(draw)]),
    ("ravel", np.ravel, lambda draw: [small(draw)]),
    ("roll", np.roll, lambda draw: [small(draw), *draw.choice([7], [(1, -2), two_axes(draw)])]),
    ("repeat", np.tile, lambda draw: [small(draw, 2), counts(draw)]),
    ("tile", np.tile, lambda draw: [small(draw), counts(draw)]),
    ("repeat_interleave", np.repeat, lambda draw: [small(draw), 3, draw.choice(None, 0, -1)]),
    (
        "unflatten",
        lambda x, dim, sizes: x.reshape(2, 3, 2, 5),
        lambda draw: [draw.values((2, 6, 5)), -2, (3, -1)],
    ),
    ("broadcast_to", np.broadcast_to, lambda draw: [draw.values((3, 1)), (2, 3, draw.size())]),
    ("tensor_split", np.array_split, lambda draw: [small(draw), draw.choice(3, [1, 4]), 1]),
    ("unfold", windows, unfolded),
    ("diagonal", np.diagonal, diagonal_of),
    ("diag", np.diag, lambda draw: [small(draw, draw.integer(1, 2), 2), draw.integer(-2, 2)]),
    (
        "diag_embed",
        lambda x, k: np.array([np.diag(row, k) for row in x]),
        lambda draw: [small(draw, 2, 1), 1],
    ),
    ("trace", np.trace, lambda draw: [small(draw, 2)]),
]:
    case(name, method(name), reference, inputs, dtypes=FEW)

case(
    "tril", function("tril"), np.tril, triangle, dtypes=(*FEW, "bfloat16", "int64", "bool"), draws=3
)
case("triu", method("triu"), np.triu, triangle, dtypes=(*FEW, "bool"))
case(
    "as_strided",
    lambda fw, x: x.clone().as_strided((3, 4), (2, 1), 1),
    lambda x: windows(x[1:], 0, 4, 2)[:3],
    lambda draw: [draw.values((11,))],
    dtypes=FEW,
)
case(
    "repeat_interleave_by_counts",
    lambda fw, x, times, total: x.repeat_interleave(times, 1, output_size=total),
    lambda x, times, total: x.repeat(times, 1),
    lambda draw: [draw.values((2, 6)), times := draw.indices(6, 4), int(times.sum())],
    dtypes=FEW,
)
case(
    "cartesian_prod",
    function("cartesian_prod"),
    lambda *vectors: np.stack(np.meshgrid(*vectors, indexing="ij"), -1).reshape(-1, 2),
    lambda draw: [small(draw, 1), small(draw, 1)],
    dtypes=FEW,
)
case(
    "meshgrid",
    function("meshgrid"),
    np.meshgrid,
    lambda draw: [*(small(draw, 1) for _ in range(3)), {"indexing": draw.choice("ij", "xy")}],
    dtypes=FEW,
)
case(
    "stacks",
    lambda fw, a, b: (fw.hstack([a, b]), fw.vstack([a, b]), fw.atleast_2d(a)),
    lambda a, b: (np.hstack([a, b]), np.vstack([a, b]), np.atleast_2d(a)),
    lambda draw: [x := small(draw, draw.integer(0, 2), 1), draw.values(x.shape)],
    dtypes=FEW,
)
case("iteration", lambda fw, x: tuple(x), tuple, lambda draw: [small(draw, least=1)], dtypes=FEW)

NUMPY_MODES = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def padded(draw):
    mode = list(NUMPY_MODES)[draw.number % 4]
    amounts = [draw.integer(0 if mode == "circular" else -1, 2) for _ in range(4)]
    return [small(draw, least=3), amounts, mode, 2 if mode == "constant" else None]


def pad(x, amounts, mode, value):
    pairs = np.reshape([*amounts, 0, 0], (3, 2))[::-1]
    options = {"constant_values": value} if value else {}
    grown = np.pad(x, pairs.clip(0), NUMPY_MODES[mode], **options)
    return grown[tuple(slice(-min(a, 0), min(b, 0) or None) for a, b in pairs)]


case(
    "pad",
    lambda fw, *args: fw.nn.functional.pad(*args),
    pad,
    padded,
    dtypes=("float64", "float32"),
    draws=8,
)
case(
    "like",
    lambda fw, x: (
        fw.zeros_like(x),
        fw.ones_like(x),
        fw.full_like(x, 1),
        x.new_ones(2, 3),
        x.new_full((2,), 0),
        x.new_zeros(()),
        x.new_tensor([1, 0]),
    ),
    lambda x: (0 * x, 0 * x + 1, 0 * x + 1, np.ones((2, 3)), np.zeros(2), 0, [1, 0]),
    lambda draw: [draw.values()],
    dtypes=("float32", "bfloat16", "int64", "bool"),
    gradient=False,
    draws=2,
)


def ramps(fw, x, count):
    options = {"dtype": x.dtype, "device": x.device}
    return (
        fw.linspace(-1, 2.5, count, **options),
        fw.logspace(0, 1, count, **options),
        fw.eye(count, 3, **options),
    )


case(
    "linspace_and_eye",
    ramps,
    lambda x, count: (np.linspace(-1, 2.5, count), np.logspace(0, 1, count), np.eye(count, 3)),
    lambda draw: [draw.values(()), [600, 0, 1, 2][draw.number]],
    gradient=False,
)
case(
    "block_diag",
    function("block_diag"),
    lambda a, b: np.block([[a, np.zeros((2, 4))], [np.zeros(3), b]]),
    lambda draw: [draw.values((2, 3)), draw.values((4,))],
    dtypes=FEW,
    draws=1,
)
case(
    "views_in_place",
    lambda fw, x: (x * 2).unsqueeze_(0).transpose_(0, 2).squeeze_(2).t_().mul_(x),
    lambda x: 2 * x * x,
    lambda draw: [small(draw, 2)],
    dtypes=FEW,
)


def folded(patches):
    """Windows of 2 x 2 on an image of 3 x 4."""
    image = np.zeros((len(patches), 2, 3, 4))
    taps = patches.reshape(len(patches), 2, 2, 2, 2, 3)
    for i, j in np.ndindex(2, 2):
        image[..., i : i + 2, j : j + 3] += taps[:, :, i, j]
    return image


case(
    "fold",
    lambda fw, patches: fw.nn.functional.fold(patches, (3, 4), 2),
    folded,
    lambda draw: [draw.values([draw.integer(1, 3), 8, 6])],
    dtypes=FEW,
)
