"""The workloads of the training benchmarks: an architecture, its sizes and a batch."""

from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.models import encoder, gpt, modern, parallel, resnet, vit

TRANSFORMERS = {  # layers, heads, width, context, batch, vocab, hidden size (0: GPT-2's block)
    "gpt-nano": (4, 4, 128, 64, 12, 65, 0),
    "rope-small": (4, 4, 256, 256, 8, 256, 704),
    "gpt-baby": (6, 6, 384, 256, 64, 65, 0),
    "rope-base": (8, 8, 512, 512, 16, 8192, 1408),
    "gpt2-124m": (12, 12, 768, 1024, 16, 50304, 0),
    "modern-small": (4, 4, 256, 256, 8, 2048, 1024),
    "modern-base": (12, 6, 768, 2048, 8, 32768, 3072),
    "encoder-small": (4, 4, 256, 128, 16, 2048, 1024),
    "encoder-base": (6, 12, 768, 512, 32, 8192, 3072),
    "vit-small": (4, 4, 256, 64, 32, 100, 1024),
    "vit-base": (12, 12, 768, 196, 64, 1000, 3072),
    "parallel-small": (4, 4, 256, 256, 8, 2048, 704),
    "parallel-base": (12, 12, 768, 1024, 16, 32000, 2048),
    # Nothing here is a round number, to show that no gain is tied to the sizes above.
    "gpt-odd": (5, 7, 336, 200, 24, 5003, 0),
    "rope-odd": (3, 5, 240, 150, 9, 1009, 650),
}
ARCHITECTURES = {"modern": modern, "encoder": encoder, "vit": vit, "parallel": parallel}
RESNET = "resnet50-b"  # followed by the batch size


def architecture(workload: str) -> ModuleType:
    named = {RESNET: resnet, **ARCHITECTURES}
    return next((module for name, module in named.items() if workload.startswith(name)), gpt)


def is_resnet(workload: str) -> bool:
    return architecture(workload) is resnet


def sizes(workload: str) -> tuple[int, ...]:
    """The sizes of a workload: a name from the table, or seven numbers, as in "vit=4,4,..."."""
    return TRANSFORMERS.get(workload) or tuple(map(int, workload.split("=")[-1].split(",")))


def make_model(fw: Any, workload: str, **options: bool) -> Any:
    """Build a workload's model in the framework `fw`. The options are those of `gpt.build`."""
    if is_resnet(workload):
        return resnet.build(fw)
    return architecture(workload).build(fw, sizes(workload), **options)


def make_batch(workload: str, rng: np.random.Generator) -> list[np.ndarray]:
    """Random inputs and targets for a workload."""
    if is_resnet(workload):
        batch, side, classes = int(workload.removeprefix(RESNET)), resnet.IMAGE_SIZE, resnet.CLASSES
    else:
        _, _, _, context, batch, classes, _ = sizes(workload)
        if architecture(workload) is not vit:
            return [rng.integers(0, classes, (batch, context)) for _ in range(2)]
        side = vit.image_size(context)
    images = rng.standard_normal((batch, 3, side, side), dtype=np.float32)
    return [images, rng.integers(0, classes, batch)]


def matmul_flops(workload: str) -> int:
    """The FLOPs of the matrix products in one training step. Backward has twice the forward's."""
    if is_resnet(workload):
        return int(workload.removeprefix(RESNET)) * resnet.flops()
    return 6 * architecture(workload).multiplications(sizes(workload))
