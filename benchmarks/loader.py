"""Times an epoch of JPEG files through miniflow's DataLoader and through PyTorch's.

    python -m benchmarks.loader [--workers 1 4 8] [--images 512] [--rounds 5] [--json FILE]

Both read the same files with the same Pillow transforms, and take turns. An epoch includes starting
and stopping the workers. Relative speed is PyTorch's median time over ours.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import miniflow as flow

BATCH, SIDE = 32, 224
MEAN = np.float32([0.485, 0.456, 0.406])[:, None, None]
DEVIATION = np.float32([0.229, 0.224, 0.225])[:, None, None]


def write_images(folder: Path, count: int) -> list[Path]:
    """Write JPEG files of blurs with some grain, which compress about as well as photographs."""
    rng = np.random.default_rng(0)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for path in paths:
        blur = Image.fromarray(rng.integers(20, 236, (12, 16, 3), np.uint8)).resize((500, 375))
        grain = rng.integers(-20, 20, (375, 500, 1))
        Image.fromarray((np.asarray(blur) + grain).astype(np.uint8)).save(path, quality=90)
    return paths


class Images:
    """A random crop, resized, perhaps mirrored, and normalised. The index seeds the choices."""

    def __init__(self, paths: list[Path], from_numpy: Any) -> None:
        self.paths, self.from_numpy = paths, from_numpy

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        left, top, mirrors = np.random.default_rng(index).integers([200, 75, 2]).tolist()
        with Image.open(self.paths[index]) as file:
            box = (left, top, left + 300, top + 300)
            image = file.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
        if mirrors:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C") / 255
        return self.from_numpy((pixels - MEAN) / DEVIATION), index % 1000


def epoch(fw: Any, paths: list[Path], workers: int) -> tuple[float, float]:
    """The seconds that an epoch takes, and a checksum that reads every page of every batch."""
    loader = fw.utils.data.DataLoader(Images(paths, fw.from_numpy), BATCH, num_workers=workers)
    start, total = time.perf_counter(), 0.0
    for images, labels in loader:
        total += float(images.numpy().reshape(-1)[::1024].sum() + labels.numpy().sum())
    return time.perf_counter() - start, total


def race(paths: list[Path], workers: int, rounds: int) -> dict[str, Any]:
    turns = [[epoch(fw, paths, workers) for fw in (flow, torch)] for _ in range(rounds + 1)][1:]
    ours, theirs = (statistics.median(seconds for seconds, _ in each) for each in zip(*turns))
    return {
        "miniflow_images_per_s": len(paths) / ours,
        "torch_images_per_s": len(paths) / theirs,
        "relative_speed": theirs / ours,
        "agree": len({total for turn in turns for _, total in turn}) == 1,
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--images", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    rows = {}
    print(f"{'workers':<9}{'miniflow images/s':>19}{'PyTorch images/s':>19}{'vs PyTorch':>12}")
    with tempfile.TemporaryDirectory() as folder:
        paths = write_images(Path(folder), options.images)
        for workers in options.workers:
            rows[workers] = row = race(paths, workers, options.rounds)
            print(
                f"{workers:<9}{row['miniflow_images_per_s']:>19.0f}"
                f"{row['torch_images_per_s']:>19.0f}{row['relative_speed']:>12.2f}"
                + "  FAILED: the batches differ"
                * (not row["agree"]),
                flush=True,
            )
    if options.json:
        options.json.write_text(json.dumps({"workers": rows}, indent=1))
    return not all(row["agree"] for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
