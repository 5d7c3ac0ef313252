"""Classifies photos with a pretrained ResNet-50, and prints their likeliest ImageNet classes.

    python examples/resnet.py photo.jpg

It needs the hub extra and Pillow. The weights come from timm/resnet50.a1_in1k, so the modules below
have that checkpoint's names. The weights are downloaded once, unless --weights names a folder that
holds them.
"""

import argparse
from pathlib import Path

import numpy as np

import miniflow as flow
from miniflow import nn

PRETRAINED = "timm/resnet50.a1_in1k"
MEAN, STD, CROPPED_SHARE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.95  # as in its training


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        outputs = 4 * width
        self.conv1, self.bn1 = conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample.extend([conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu()
        y = self.bn2(self.conv2(y)).relu()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu()


def stage(inputs, width, blocks, stride):
    rest = [Bottleneck(4 * width, width, 1) for _ in range(blocks - 1)]
    return nn.Sequential(Bottleneck(inputs, width, stride), *rest)


class ResNet50(nn.Module):
    def __init__(self, classes=1000):
        super().__init__()
        self.conv1, self.bn1 = conv(3, 64, 7, stride=2), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = stage(64, 64, blocks=3, stride=1)
        self.layer2 = stage(256, 128, blocks=4, stride=2)
        self.layer3 = stage(512, 256, blocks=6, stride=2)
        self.layer4 = stage(1024, 512, blocks=3, stride=2)
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(2048, classes)

    def forward(self, images):
        x = self.maxpool(self.bn1(self.conv1(images)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


def weights_file(source=PRETRAINED):
    """The path of the weights. `source` is a folder, or a name on the Hugging Face hub."""
    if Path(source).is_dir():
        return Path(source, "model.safetensors")
    from huggingface_hub import hf_hub_download

    return hf_hub_download(source, "model.safetensors")


def read_image(path, size):
    """Crop a picture to its central square and normalize it. The shape is (3, size, size)."""
    from PIL import Image

    with Image.open(path) as image:
        side = CROPPED_SHARE * min(image.size)
        left, top = ((length - side) / 2 for length in image.size)
        box = left, top, left + side, top + side
        pixels = np.array(image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC, box))
    return flow.tensor((pixels / 255 - MEAN) / STD).float().permute(2, 0, 1)


def main(argv=None):
    parser = argparse.ArgumentParser(description="Classify photos with a pretrained ResNet-50.")
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--weights", default=PRETRAINED, help="a name on the hub, or a folder")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    images = flow.stack([read_image(path, args.size) for path in args.photos])
    model = ResNet50()
    model.load_state_dict(flow.load(weights_file(args.weights)))
    with flow.no_grad():
        chances, classes = model.to(args.device).eval()(images.to(args.device)).softmax(1).topk(3)
    for path, *best in zip(args.photos, classes.tolist(), chances.tolist()):
        print(
            f"{path}:", ", ".join(f"class {index} ({chance:.1%})" for index, chance in zip(*best))
        )
    return classes[:, 0].tolist()


if __name__ == "__main__":
    main()
