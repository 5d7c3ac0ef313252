"""A vision transformer with a class token, layer scale and smoothed labels.

In its sizes, the context is the number of patches in a square image, and the vocabulary is the
number of classes.
"""

import math
from typing import Any

PATCH = 16


def image_size(patches: int) -> int:
    return PATCH * math.isqrt(patches)


def multiplications(sizes: tuple[int, ...]) -> int:
    layers, _, width, patches, batch, classes, hidden = sizes
    layer = (patches + 1) * width * (4 * width + 2 * hidden + 2 * (patches + 1))
    return batch * (layers * layer + width * (patches * 3 * PATCH**2 + classes))


def build(fw: Any, sizes: tuple[int, ...]) -> Any:
    nn, F = fw.nn, fw.nn.functional
    layers, heads, width, patches, _, classes, hidden = sizes

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
            self.scale1, self.scale2 = (nn.Parameter(fw.full((width,), 0.1)) for _ in range(2))

        def forward(self, x: Any) -> Any:
            b, t, _ = x.shape
            qkv = self.qkv(self.ln1(x)).reshape(b, t, 3, heads, -1).permute(2, 0, 3, 1, 4)
            y = F.scaled_dot_product_attention(*qkv.unbind(0))
            x = x + self.scale1 * self.proj(y.transpose(1, 2).reshape(b, t, width))
            return x + self.scale2 * self.mlp(self.ln2(x))

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Conv2d(3, width, PATCH, PATCH)
            self.class_token = nn.Parameter(fw.zeros(1, 1, width))
            self.positions = nn.Parameter(fw.zeros(1, patches + 1, width))
            self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
            self.ln, self.head = nn.LayerNorm(width), nn.Linear(width, classes)

        def forward(self, images: Any, labels: Any) -> Any:
            x = self.embed(images).flatten(2).transpose(1, 2)
            x = fw.cat([self.class_token.expand(len(x), -1, -1), x], dim=1) + self.positions
            logits = self.head(self.ln(self.blocks(x))[:, 0])
            return F.cross_entropy(logits, labels, label_smoothing=0.1)

    return Model()
