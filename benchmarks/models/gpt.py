"""GPT-2. Given a hidden size, the model has rotary embeddings and a gated MLP instead."""

from typing import Any

import numpy as np

from benchmarks.models.rotary import add_rotary_tables, rotary_angles


def multiplications(sizes: tuple[int, ...]) -> int:
    layers, _, width, context, batch, vocab, hidden = sizes
    layer = width * (4 * width + (3 * hidden or 8 * width) + context)
    return batch * context * (layers * layer + width * vocab)


def build(fw: Any, sizes: tuple[int, ...], fused: bool = False, checkpointed: bool = False) -> Any:
    nn, F = fw.nn, fw.nn.functional
    layers, heads, width, context, _, vocab, hidden = sizes
    head = width // heads

    def rotate(x: Any, cos: Any, sin: Any) -> Any:  # x is (batch, time, heads, head)
        if fused:
            return fw._C.fused_apply_rotary_emb(x, cos=cos, sin=sin, x_layout="BMHK", mode="plane")
        swapped = fw.cat([-x[..., head // 2 :], x[..., : head // 2]], dim=-1)
        return x * cos[:, None].to(x.dtype) + swapped * sin[:, None].to(x.dtype)

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up = nn.Linear(width, hidden or 4 * width)
            self.down = nn.Linear(hidden or 4 * width, width)
            if hidden:
                self.gate = nn.Linear(width, hidden)

        def forward(self, x: Any, cos: Any, sin: Any) -> Any:
            b, t, _ = x.shape
            q, k, v = (p.view(b, t, heads, head) for p in self.qkv(self.ln1(x)).split(width, dim=2))
            if hidden:
                q, k = rotate(q, cos, sin), rotate(k, cos, sin)
            y = F.scaled_dot_product_attention(
                *(p.transpose(1, 2) for p in (q, k, v)), is_causal=True
            )
            x = x + self.proj(y.transpose(1, 2).reshape(b, t, width))
            h = self.ln2(x)
            if not hidden:
                return x + self.down(F.gelu(self.up(h), approximate="tanh"))
            if fused:
                return x + self.down(fw._C.fused_fast_gelu_mul(self.gate(h), self.up(h)))
            return x + self.down(F.gelu(self.gate(h), approximate="tanh") * self.up(h))

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Embedding(vocab, width)
            if not hidden:
                self.positions = nn.Embedding(context, width)
            self.blocks = nn.ModuleList([Block() for _ in range(layers)])
            self.ln = nn.LayerNorm(width)
            self.head = nn.Linear(width, vocab, bias=False)
            self.head.weight = self.tokens.weight
            add_rotary_tables(fw, self, np.tile(rotary_angles(context, head), 2))

        def forward(self, ids: Any, targets: Any) -> Any:
            x = self.tokens(ids)
            if not hidden:
                x = x + self.positions(fw.arange(ids.shape[1], device=ids.device))
            for block in self.blocks:
                if checkpointed:
                    x = fw.utils.checkpoint.checkpoint(
                        block, x, self.cos, self.sin, use_reentrant=False
                    )
                else:
                    x = block(x, self.cos, self.sin)
            return F.cross_entropy(self.head(self.ln(x)).view(-1, vocab), targets.view(-1))

    return Model()
