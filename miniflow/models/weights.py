"""The tensors of a Hugging Face checkpoint, in one file or several."""

from __future__ import annotations

import glob
import os
from pathlib import Path

from miniflow import Tensor
from miniflow.models.files import FileError, Settings, find_folder, read_json
from miniflow.serialization.files import SafetensorsFile
from miniflow.serialization.torch_files import TorchWeights

ARCHIVES = ARCHIVE, ARCHIVE_SHARDS = "pytorch_model.bin", "pytorch_model-*-of-*.bin"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def read_index(folder: Path) -> dict[str, str]:
    """Map the name of each tensor to the name of the shard file that holds it."""
    index = Settings(read_json(folder / INDEX), folder / INDEX)
    shard_of = index.section("weight_map").values
    if not shard_of or any(not isinstance(s, str) or "/" in s for s in shard_of.values()):
        raise index.error("weight_map", "must map tensor names to files in this folder")
    return shard_of


def find_weights(name_or_folder: str | os.PathLike[str]) -> Path:
    """The model's folder. For a hub model, download its weights there first."""
    folder = find_folder(name_or_folder, SINGLE, INDEX)
    if (folder / INDEX).exists() and not (folder / SINGLE).exists():
        return find_folder(name_or_folder, *map(glob.escape, set(read_index(folder).values())))
    return folder if (folder / SINGLE).exists() else find_folder(name_or_folder, *ARCHIVES)


class Weights:
    """A checkpoint's tensors, by name. Opening reads and checks only the files' headers."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, SafetensorsFile | TorchWeights] = {}  # by tensor name
        self.path = folder / SINGLE
        if self.path.exists():
            self._add(self.path)
        elif (folder / INDEX).exists():
            self.path = folder / INDEX
            self._add_shards()
        elif archives := [*folder.glob(ARCHIVE)] or sorted(folder.glob(ARCHIVE_SHARDS)):
            self.path = archives[0] if len(archives) == 1 else folder / ARCHIVE_SHARDS
            for path in archives:
                self._add(path)
        else:
            raise FileError(f"{folder}: has none of {SINGLE}, {INDEX} and {ARCHIVE}")

    def _add_shards(self) -> None:
        shard_of = read_index(self.path.parent)
        for shard in sorted(set(shard_of.values())):
            if not (path := self.path.parent / shard).is_file():
                raise FileError(f"{path}: this shard is missing; {INDEX} lists it")
            self._add(path)
        for name, shard in shard_of.items():
            if name not in self.files:
                raise FileError(f"{self.path.parent / shard}: has no {name}; {INDEX} lists it")

    def _add(self, path: Path) -> None:
        file = TorchWeights(path) if path.suffix == ".bin" else SafetensorsFile(path)
        for name in file:
            if self.files.setdefault(name, file) is not file:
                raise FileError(f"{path}: {name} is in {self.files[name].name} as well")

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a stored tensor. Raises unless the tensor has a floating dtype."""
        file = self.files[name]
        if not (dtype := file.dtype(name)).is_floating_point:
            raise FileError(f"{file.name}: {name} must have a floating dtype, got {dtype}")
        return file.shape(name)

    def read(self, name: str) -> Tensor:
        return self.files[name][name]
