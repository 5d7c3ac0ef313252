"""The files in a run's folder. A resumed run trusts the checkpoint, and can remake the others."""

from __future__ import annotations

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from miniflow.models.export import ADAPTER, ADAPTER_FILES, STAGING
from miniflow.models.files import CONFIG, GENERATION_CONFIG, FileError, replacing, write_text
from miniflow.models.snapshot import CHECKPOINT
from miniflow.models.tokenizer import Tokenizer
from miniflow.models.tokenizer_files import MAIN_FILE, SIDE_FILES
from miniflow.models.weights import INDEX, SINGLE

METRICS, PLOT, REPORT = "metrics.jsonl", "loss.png", "graph.html"
_RESULTS = (CONFIG, SINGLE, INDEX, GENERATION_CONFIG, MAIN_FILE, *SIDE_FILES, *ADAPTER_FILES, PLOT)
# The temporary files that flow.save and the safetensors package leave if a save is killed.
_HALF_WRITTEN = (f".{CHECKPOINT}.*.tmp", f".{SINGLE}.*.tmp", ".tmp" + "[0-9A-Za-z]" * 6)
_DEFAULT_PARENT = Path("runs")
_LOCK = ".lock"

Metrics = list[dict[str, Any]]


def default_folder(earlier: bool) -> Path:
    """The next free folder of runs/1, runs/2, ..., or with `earlier` the latest one in use."""
    numbers = [int(path.name) for path in _DEFAULT_PARENT.glob("*") if path.name.isdecimal()]
    return _DEFAULT_PARENT / str(
        max(numbers, default=1) if earlier else max(numbers, default=0) + 1
    )


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Lock the folder against other runs. The system frees the lock even after `kill -9`."""
    if folder.exists() and not folder.is_dir():
        raise FileError(f"{folder}: --out must be a folder, and this is a file")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileError(f"{folder}: another run is writing to this folder") from None
    except OSError:
        pass  # some network file systems have no locks
    try:
        yield
    finally:
        lock.release()
        if is_new and all(path.name == _LOCK for path in folder.iterdir()):
            shutil.rmtree(folder)  # a refused run leaves nothing behind


def check_unused(folder: Path, resuming: bool) -> None:
    """Refuse a folder that already holds a run or a model.

    A run that was killed before its first checkpoint leaves only metrics. `--resume` restarts it.
    """
    for name in (CHECKPOINT, *_RESULTS) + (METRICS,) * (not resuming):
        if (folder / name).exists():
            ways = "--resume continues it, " * (folder / CHECKPOINT).exists()
            raise FileError(
                f"{folder}: holds an earlier run ({name}); {ways}--overwrite replaces it, "
                "and --out chooses another folder"
            )


def tokens_name(text_digest: str, tokenizer: Tokenizer) -> str:
    """The token file's name. It hashes the text and the tokenizer, so no stale file is reused."""
    digest = hashlib.sha256((text_digest + tokenizer.files[MAIN_FILE]).encode()).hexdigest()
    return f"tokens-{digest[:16]}.bin"


def records(folder: Path, has_own_report: bool) -> list[Path]:
    """The earlier run's files that --overwrite replaces, once the new run has a checkpoint."""
    names = (CHECKPOINT, METRICS, PLOT, *[REPORT] * (not has_own_report))
    return [folder / name for name in names if (folder / name).exists()]


def drop_tokens_but(folder: Path, kept: Path | None) -> None:
    for path in folder.glob(f"tokens-{'[0-9a-f]' * 16}.bin"):
        if path != kept:
            path.unlink()


def drop_adapter(folder: Path) -> None:
    """Remove an earlier run's LoRA adapter, once the model that it belongs to is replaced."""
    for name in ADAPTER_FILES:
        if (folder / name).exists():
            (folder / name).unlink()
    with contextlib.suppress(OSError):  # it is not there, or holds files of the user's
        (folder / ADAPTER).rmdir()


def rewind(folder: Path, metrics: Metrics) -> None:
    """Remove half-written files, and reset the metrics to the checkpoint's. Keep any export."""
    for path in folder.glob(f"{STAGING}*"):
        shutil.rmtree(path)
    for pattern in _HALF_WRITTEN:
        for path in filter(Path.is_file, folder.glob(pattern)):
            path.unlink()
    write_text(folder / METRICS, "".join(json.dumps(line) + "\n" for line in metrics))


def append_metrics(folder: Path, line: dict[str, Any]) -> None:
    """Append a line to the metrics. If the write fails, as on a full disk, no part of it stays."""
    data = memoryview(json.dumps(line).encode() + b"\n")
    with (folder / METRICS).open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError as error:
            file.truncate(size)
            raise OSError(error.errno, error.strerror, file.name) from None


def plot_losses(folder: Path, metrics: Metrics) -> None:
    """Draw the loss curves, if the plot extra is installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        (folder / PLOT).unlink(missing_ok=True)  # an older plot would be out of date
        return
    figure = Figure(figsize=(6, 3.6), dpi=150, layout="constrained")
    axes = figure.subplots()
    steps = [line["step"] for line in metrics]
    for key, label in (("train_loss", "training"), ("val_loss", "validation")):
        axes.plot(steps, [line[key] for line in metrics], marker=".", label=label)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(folder / PLOT) as partial:
        figure.savefig(partial, format="png")
