import numpy as np
import references

from table import case

UNPACKED = ["BMHK", "BHMK", "MBHK", "BM(HK)", "MB(HK)"]
BATCHED = [*UNPACKED, "BM(H2K)", "MB(H2K)", "BM(H3K)", "MB(H3K)"]


def shape_in(layout, batch, length, heads, size):
    """The shape of a tensor of these logical sizes. In the (BM) layouts, `batch` is 1."""
    order, slots, rank = references.LAYOUTS[layout]
    sizes = {"B": batch, "M": length, "T": length, "H": heads, "K": size}
    shape = [sizes[axis] for axis in order]
    return tuple(shape) if rank == len(order) else (*shape[:-2], heads * slots * size)


def options(draw):
    """The shapes of x and y; cos, sin and position_ids; and the other options."""
    batch, length, heads = draw.shape(3) if draw.number % 3 == 2 else [draw.size(1) for _ in "BMH"]
    batch, length = min(batch, 3), length if draw.number else 70
    planes = draw.choice(0, 1, 2)  # none means no position_ids
    width = draw.choice(2, 4, 6, 10, 16, 32, 32, 64)
    rotary_size = width * (planes or 1)
    size = rotary_size + draw.choice(0, 0, 0, 1, 2, 8)
    x_layout, output_layout = draw.choice(*BATCHED), draw.choice(*UNPACKED)
    rows = length + draw.integer(1, 3)
    tables = [None, None]
    if draw.flag():  # not a real cosine and sine, which repeat within a pair and so hide mistakes
        tables = [draw.values((rows, width), -1, 1) for _ in tables]
    ids = draw.indices((batch, planes, length), rows, draw.choice(np.int32, np.int64))
    given = {
        "x_layout": x_layout,
        "output_layout": None if x_layout == output_layout else output_layout,
        "mode": draw.choice("plane", "interval"),
        "tensor_index": draw.choice(1, 2) if "2" in x_layout else draw.choice(None, 0, 1, 2),
        "k_size": size if "(" in x_layout or draw.flag() else None,
        "base": draw.choice(1e4, 100, 5e5),
        "rotary_size": None if size == rotary_size else rotary_size,
    }
    shapes = [shape_in(layout, batch, length, heads, size) for layout in (x_layout, output_layout)]
    # The tables get no gradient, so they travel as float32, which the harness does not vary.
    tables = [t if t is None else (np.round(t * 128) / 128).astype(np.float32) for t in tables]
    given["narrow_tables"] = draw.dtype == "float64" or draw.flag()
    return shapes, [*tables, ids if planes else None], given


def forward_inputs(draw):
    shapes, sides, given = options(draw)
    return [draw.values(shapes[0]), *sides, given]


def backward_inputs(draw):
    shapes, sides, given = options(draw)
    return [*map(draw.values, shapes), *sides, given]


def called(name):
    def call(fw, x, *operands, narrow_tables, **given):
        *dy, cos, sin, ids = operands
        if cos is not None and (narrow_tables or x.dtype is fw.float64):
            cos, sin = cos.to(x.dtype), sin.to(x.dtype)
        return getattr(fw._C, name)(x, *dy, cos=cos, sin=sin, position_ids=ids, **given)

    def reference(x, *operands, narrow_tables, **given):
        *dy, cos, sin, ids = operands
        return getattr(references, name)(x, *dy, cos=cos, sin=sin, position_ids=ids, **given)

    return name, call, reference


case(*called("fused_apply_rotary_emb"), forward_inputs, in_torch=False, draws=24)
case(*called("fused_apply_rotary_emb_grad"), backward_inputs, in_torch=False, draws=8)
