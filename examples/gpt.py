"""A character-level GPT in plain PyTorch style. With `import torch` it runs unchanged in PyTorch.

python examples/gpt.py --steps 500
"""

import argparse
import math
import pydoc_data.topics
import random

import miniflow as torch

nn, F = torch.nn, torch.nn.functional


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(x).split(width, dim=2)
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.project(y.transpose(1, 2).reshape(batch, length, width))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), SelfAttention(width, heads))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary, context, width, heads, layers):
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        return self.head(self.norm(self.blocks(x)))

    @torch.no_grad()
    def generate(self, ids, count, top_k=10):
        for _ in range(count):
            logits = self(ids[:, -self.context :])[:, -1]
            logits[logits < logits.topk(top_k).values[:, [-1]]] = -math.inf
            ids = torch.cat([ids, torch.multinomial(logits.softmax(-1), 1)], dim=1)
        return ids


def load_text():
    """Return the alphabet of the reference manual that ships with Python, and its text as ids."""
    text = "".join(pydoc_data.topics.topics.values())
    alphabet = sorted(set(text))
    ids = {character: i for i, character in enumerate(alphabet)}
    return alphabet, torch.tensor([ids[character] for character in text])


def train(model, data, steps, batch_size):
    """Yields the loss of each step."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    rng = random.Random(0)
    for _ in range(steps):
        starts = [rng.randrange(len(data) - model.context) for _ in range(batch_size)]
        windows = torch.stack([data[start : start + model.context + 1] for start in starts])
        loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()


def main(argv=None):
    parser = argparse.ArgumentParser(description="Train a small GPT on Python's manual.")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    alphabet, data = load_text()
    data = data.to(args.device)
    model = GPT(len(alphabet), args.context, args.width, 4, args.layers).to(args.device)
    for step, loss in enumerate(train(model, data, args.steps, batch_size=16), 1):
        if step % 50 == 0 or step == args.steps:
            print(f"step {step}: loss {loss:.3f}")
    sample = model.generate(data[None, :8], 3 * args.context)
    print("".join(alphabet[i] for i in sample[0].tolist()))
    return loss


if __name__ == "__main__":
    main()
