"""A decoder whose blocks run attention and a SwiGLU in parallel, with norms before and after.

The rotary embedding rotates half of each head, and the loss includes a z-loss.
"""

from typing import Any

import numpy as np

from benchmarks.models.rotary import add_rotary_tables, rotary_angles


def multiplications(sizes: tuple[int, ...]) -> int:
    layers, _, width, context, batch, vocab, hidden = sizes
    layer = width * (4 * width + 3 * hidden + context)
    return batch * context * (layers * layer + width * vocab)


def build(fw: Any, sizes: tuple[int, ...]) -> Any:
    nn, F = fw.nn, fw.nn.functional
    layers, heads, width, context, _, vocab, hidden = sizes
    turned = width // heads // 2

    def rotate(x: Any, cos: Any, sin: Any) -> Any:  # x is (batch, heads, time, head)
        part, rest = x[..., :turned], x[..., turned:]
        first, second = part.chunk(2, dim=-1)
        part = part * cos + fw.cat([-second, first], dim=-1) * sin
        return fw.cat([part.to(x.dtype), rest], dim=-1)

    class Norm(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight = nn.Parameter(fw.zeros(width))

        def forward(self, x: Any) -> Any:
            wide = x.float()
            wide = wide * fw.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
            return (wide * (1 + self.weight)).type_as(x)

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.before, self.after_attention, self.after_mlp = Norm(), Norm(), Norm()
            self.q, self.k, self.v, self.proj = (nn.Linear(width, width, False) for _ in range(4))
            self.gate, self.up = (nn.Linear(width, hidden, False) for _ in range(2))
            self.down = nn.Linear(hidden, width, False)

        def forward(self, x: Any, cos: Any, sin: Any) -> Any:
            b, t, _ = x.shape
            h = self.before(x)
            q, k, v = (
                layer(h).view(b, t, heads, -1).transpose(1, 2) for layer in (self.q, self.k, self.v)
            )
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            attended = self.proj(y.transpose(1, 2).reshape(b, t, width))
            mixed = self.down(F.silu(self.gate(h)) * self.up(h))
            return x + self.after_attention(attended) + self.after_mlp(mixed)

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Embedding(vocab, width)
            self.blocks = nn.ModuleList([Block() for _ in range(layers)])
            self.norm, self.head = Norm(), nn.Linear(width, vocab, bias=False)
            add_rotary_tables(fw, self, np.tile(rotary_angles(context, turned), 2))

        def forward(self, ids: Any, targets: Any) -> Any:
            x = self.tokens(ids) * width**0.5
            for block in self.blocks:
                x = block(x, self.cos, self.sin)
            logits = self.head(self.norm(x)).float().view(-1, vocab)
            z_loss = logits.logsumexp(-1).square().mean()
            return F.cross_entropy(logits, targets.view(-1)) + 1e-4 * z_loss

    return Model()
