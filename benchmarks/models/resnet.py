"""ResNet-50."""

from collections.abc import Iterator
from typing import Any

STAGES = [(64, 3), (128, 4), (256, 6), (512, 3)]  # inner width, blocks
IMAGE_SIZE, CLASSES = 224, 1000


def _bottlenecks() -> Iterator[tuple[int, int, int]]:
    """The input channels, inner width and stride of each of ResNet-50's blocks."""
    inputs = 64
    for stage, (width, blocks) in enumerate(STAGES):
        for block in range(blocks):
            yield inputs, width, 2 if stage and not block else 1
            inputs = 4 * width


def flops() -> int:
    """The FLOPs of a training step on one image. The image itself needs no gradient."""
    stem = 3 * 7 * 7 * 64 * (IMAGE_SIZE // 2) ** 2
    side, products = IMAGE_SIZE // 4, 2048 * CLASSES
    for inputs, width, stride in _bottlenecks():
        products += inputs * width * side**2
        side //= stride
        shortcut = 0 if inputs == 4 * width else inputs * 4 * width
        products += (3 * 3 * width * width + width * 4 * width + shortcut) * side**2
    return 4 * stem + 6 * products


def build(fw: Any) -> Any:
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
