"""A decoder with weightless RMS norms, grouped queries, QK-norm, squared ReLU and a logit cap."""

from typing import Any

from benchmarks.models.rotary import add_rotary_tables, rotary_angles


def multiplications(sizes: tuple[int, ...]) -> int:
    layers, _, width, context, batch, vocab, hidden = sizes
    layer = width * (3 * width + 2 * hidden + context)
    return batch * context * (layers * layer + width * vocab)


def build(fw: Any, sizes: tuple[int, ...]) -> Any:
    nn, F = fw.nn, fw.nn.functional
    layers, heads, width, context, _, vocab, hidden = sizes
    head = width // heads

    def norm(x: Any) -> Any:
        return F.rms_norm(x, (x.shape[-1],), eps=1e-6)

    def rotate(x: Any, cos: Any, sin: Any) -> Any:  # x is (batch, time, heads, head)
        first, second = x.chunk(2, dim=-1)
        return fw.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.q = nn.Linear(width, heads * head, bias=False)
            self.k, self.v = (nn.Linear(width, heads // 2 * head, bias=False) for _ in "kv")
            self.proj = nn.Linear(width, width, bias=False)
            self.up = nn.Linear(width, hidden, bias=False)
            self.down = nn.Linear(hidden, width, bias=False)

        def forward(self, x: Any, cos: Any, sin: Any) -> Any:
            b, t, _ = x.shape
            h = norm(x)
            q, k, v = (layer(h).view(b, t, -1, head) for layer in (self.q, self.k, self.v))
            q, k = (norm(rotate(p, cos, sin)).to(v.dtype) for p in (q, k))
            y = F.scaled_dot_product_attention(
                *(p.transpose(1, 2) for p in (q, k, v)), is_causal=True, enable_gqa=True
            )
            x = x + self.proj(y.transpose(1, 2).reshape(b, t, width))
            return x + self.down(F.relu(self.up(norm(x))).square())

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Embedding(vocab, width)
            self.blocks = nn.ModuleList([Block() for _ in range(layers)])
            self.head = nn.Linear(width, vocab, bias=False)
            add_rotary_tables(fw, self, rotary_angles(context, head)[:, None])

        def forward(self, ids: Any, targets: Any) -> Any:
            x = norm(self.tokens(ids))
            for block in self.blocks:
                x = block(x, self.cos, self.sin)
            logits = 15 * fw.tanh(self.head(norm(x)).float() / 15)
            return F.cross_entropy(logits.view(-1, vocab), targets.view(-1))

    return Model()
