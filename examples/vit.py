"""A small vision transformer, trained as one graph.

The task: is the shape somewhere in a noisy picture a square, a ring, a plus or a cross?

    python examples/vit.py
"""

import argparse

import numpy as np

import miniflow as flow
from miniflow import nn
from miniflow.nn import functional as F

CLASSES, RADIUS, PATCH = 4, 3, 4


def make_pictures(count, size, rng):
    """Return pictures of shape (count, 1, size, size), and the class of each picture."""
    labels = rng.integers(CLASSES, size=count)
    centres = rng.integers(RADIUS, size - RADIUS, (2, count, 1, 1))
    dy, dx = abs(np.indices((size, size))[:, None] - centres)  # distances from the shape's centre
    near, far = np.minimum(dy, dx), np.maximum(dy, dx)
    shapes = np.stack([far < RADIUS, far == RADIUS, near == 0, near == far]) & (far <= RADIUS)
    pictures = shapes[labels, np.arange(count)] + rng.normal(0, 0.1, (count, size, size))
    return flow.tensor(pictures[:, None]).float(), flow.tensor(labels)


class VisionTransformer(nn.Module):
    def __init__(self, size, width, layers):
        super().__init__()
        self.patches = nn.Conv2d(1, width, PATCH, stride=PATCH)
        self.class_token = nn.Parameter(flow.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * flow.randn(1 + (size // PATCH) ** 2, width))
        layer = nn.TransformerEncoderLayer(
            width, 4, 2 * width, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, layers, norm=nn.LayerNorm(width))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, pictures):
        tokens = self.patches(pictures).flatten(2).transpose(1, 2)
        tokens = flow.cat([self.class_token.expand(len(tokens), -1, -1), tokens], dim=1)
        return self.head(self.encoder(tokens + self.positions)[:, 0])


class TrainingStep(nn.Graph):
    def __init__(self, model, steps):
        super().__init__()
        self.model = model
        optimizer = flow.optim.AdamW(model.parameters(), lr=3e-3)
        schedule = flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        self.add_optimizer(optimizer, lr_sch=schedule)

    def build(self, pictures, labels):
        loss = F.cross_entropy(self.model(pictures), labels)
        loss.backward()
        return loss


def main(argv=None):
    parser = argparse.ArgumentParser(description="Train a vision transformer on drawn shapes.")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--size", type=int, default=16, help="of a picture's side, at least 8")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    flow.manual_seed(0)
    rng = np.random.default_rng(0)
    model = VisionTransformer(args.size, args.width, args.layers).to(args.device)
    train = TrainingStep(model, args.steps)
    for step in range(1, args.steps + 1):
        loss = train(*(x.to(args.device) for x in make_pictures(64, args.size, rng)))
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.3f}")
    pictures, labels = (x.to(args.device) for x in make_pictures(500, args.size, rng))
    with flow.no_grad():
        accuracy = (model.eval()(pictures).argmax(1) == labels).float().mean().item()
    print(f"test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
