"""Writes the compiler's report on a transformer block that is written without any fused op.

python examples/report.py [--out report.html] [--device cuda]

Open the page in a browser. Its stages show the patterns finding the norms, the rotary embedding,
the attention, the gate and the loss in this code, and then the passes fusing what is left.
"""

import argparse
import math

import miniflow as flow
from miniflow import nn

VOCABULARY, WIDTH, HEADS, LENGTH = 512, 128, 4, 64


class RmsNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(flow.ones(WIDTH))

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return x * flow.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        angles = flow.outer(flow.arange(LENGTH), 10000 ** -flow.linspace(0, 1, WIDTH // HEADS // 2))
        self.register_buffer("cos", angles.cos().repeat(1, 2))
        self.register_buffer("sin", angles.sin().repeat(1, 2))
        self.register_buffer("is_future", flow.ones(LENGTH, LENGTH, dtype=flow.bool).triu(1))

    def rotated(self, x: flow.Tensor) -> flow.Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + flow.cat([-second, first], -1) * self.sin

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        layers = (self.q, self.k, self.v)
        q, k, v = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in layers)
        scores = self.rotated(q) @ self.rotated(k).transpose(-2, -1) / math.sqrt(WIDTH // HEADS)
        weights = scores.masked_fill(self.is_future, -math.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.attention_norm, self.attention, self.mlp_norm = RmsNorm(), Attention(), RmsNorm()
        self.gate, self.up = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, tokens: flow.Tensor) -> flow.Tensor:
        x = self.embedding(tokens)
        x = x + self.attention(self.attention_norm(x))
        normed = self.mlp_norm(x)
        gate = self.gate(normed)
        return self.head(x + self.down(gate * gate.sigmoid() * self.up(normed)))


class Step(nn.Graph):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.AdamW(model.parameters()))

    def build(self, tokens: flow.Tensor, targets: flow.Tensor) -> flow.Tensor:
        loss = -self.model(tokens).log_softmax(-1).gather(-1, targets.unsqueeze(-1)).mean()
        loss.backward()
        return loss


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="report.html")
    parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)

    tokens, targets = flow.randint(VOCABULARY, (2, 8, LENGTH), device=options.device)
    Step(Model().to(options.device)).report(options.out, tokens, targets)
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    main()
