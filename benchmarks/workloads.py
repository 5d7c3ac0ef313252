"""The models of the speed stats. One source serves every framework `fw`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

TRANSFORMERS = {  # layers, heads, width, context, batch, vocab, gated hidden size (0: GPT-2 block)
    "gpt-nano": (4, 4, 128, 64, 12, 65, 0),
    "rope-small": (4, 4, 256, 256, 8, 256, 704),
    "gpt-baby": (6, 6, 384, 256, 64, 65, 0),
    "rope-base": (8, 8, 512, 512, 16, 8192, 1408),
    "gpt2-124m": (12, 12, 768, 1024, 16, 50304, 0),
    # Nothing here is a round number, to show that no gain is tied to the sizes above.
    "gpt-odd": (5, 7, 336, 200, 24, 5003, 0),
    "rope-odd": (3, 5, 240, 150, 9, 1009, 650),
}
RESNET = "resnet50-b"  # and then the batch size
RESNET_STAGES = [(64, 3), (128, 4), (256, 6), (512, 3)]  # inner width, blocks
IMAGE_SIZE, CLASSES = 224, 1000


def is_resnet(workload: str) -> bool:
    return workload.startswith(RESNET)


def sizes(workload: str) -> tuple[int, ...]:
    """A name from the table, or seven comma-separated sizes in its order."""
    return TRANSFORMERS.get(workload) or tuple(map(int, workload.split(",")))


def make_batch(workload: str, rng: np.random.Generator) -> list[np.ndarray]:
    """Inputs and targets."""
    if is_resnet(workload):
        count = int(workload.removeprefix(RESNET))
        images = rng.standard_normal((count, 3, IMAGE_SIZE, IMAGE_SIZE), dtype=np.float32)
        return [images, rng.integers(0, CLASSES, count)]
    _, _, _, context, batch, vocab, _ = sizes(workload)
    return [rng.integers(0, vocab, (batch, context)) for _ in range(2)]


def matmul_flops(workload: str) -> int:
    """Of one training step: forward, and twice as many again backward."""
    if is_resnet(workload):
        return int(workload.removeprefix(RESNET)) * _resnet_flops()
    layers, _, width, context, batch, vocab, hidden = sizes(workload)
    weights = layers * width * (4 * width + (3 * hidden or 8 * width)) + width * vocab
    causal_attention = layers * width * context
    return 6 * batch * context * (weights + causal_attention)


def transformer(fw: Any, name: str, fused: bool, checkpointed: bool = False) -> Any:
    nn, F = fw.nn, fw.nn.functional
    layers, heads, width, context, _, vocab, hidden = sizes(name)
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
            angles = np.outer(np.arange(context), 1e4 ** (-np.arange(0, head, 2) / head))
            angles = np.concatenate([angles, angles], axis=1)
            self.register_buffer("cos", fw.tensor(np.cos(angles).astype(np.float32)))
            self.register_buffer("sin", fw.tensor(np.sin(angles).astype(np.float32)))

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


def _bottlenecks() -> Iterator[tuple[int, int, int]]:
    """The input channels, inner width and stride of each of ResNet-50's blocks."""
    inputs = 64
    for stage, (width, blocks) in enumerate(RESNET_STAGES):
        for block in range(blocks):
            yield inputs, width, 2 if stage and not block else 1
            inputs = 4 * width


def _resnet_flops() -> int:
    """For one image, which itself gets no gradient."""
    stem = 3 * 7 * 7 * 64 * (IMAGE_SIZE // 2) ** 2
    side, products = IMAGE_SIZE // 4, 2048 * CLASSES
    for inputs, width, stride in _bottlenecks():
        products += inputs * width * side**2
        side //= stride
        shortcut = 0 if inputs == 4 * width else inputs * 4 * width
        products += (3 * 3 * width * width + width * 4 * width + shortcut) * side**2
    return 4 * stem + 6 * products


def resnet50(fw: Any) -> Any:
    nn = fw.nn

    def unit(inputs: int, outputs: int, size: int, stride: int = 1) -> list[Any]:
        convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
        return [convolution, nn.BatchNorm2d(outputs)]

    class Bottleneck(nn.Module):
        def __init__(self, inputs: int, width: int, stride: int) -> None:
            super().__init__()
            narrow = [*unit(inputs, width, 1), nn.ReLU(), *unit(width, width, 3, stride), nn.ReLU()]
            self.branch = nn.Sequential(*narrow, *unit(width, 4 * width, 1))
            projection = [] if inputs == 4 * width else unit(inputs, 4 * width, 1, stride)
            self.shortcut = nn.Sequential(*projection)

        def forward(self, x: Any) -> Any:
            return fw.relu(self.branch(x) + self.shortcut(x))

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = nn.Sequential(*unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
            self.blocks = nn.Sequential(*(Bottleneck(*block) for block in _bottlenecks()))
            self.head = nn.Sequential(
                nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, CLASSES)
            )

        def forward(self, images: Any, labels: Any) -> Any:
            return nn.functional.cross_entropy(self.head(self.blocks(self.stem(images))), labels)

    return Model()
