"""Fuzzes the reader of `torch.save` files with atheris (`pip install atheris`), under a memory cap.

    python scripts/fuzz_torch_files.py CORPUS_FOLDER -max_total_time=300

An input that starts with the zip signature is loaded as the whole file. Any other input is used as
the pickle inside a valid archive. Loading must either give a readable result or raise
ArgumentError, and any other outcome is a bug.
"""

import io
import resource
import sys
import warnings
import zipfile
from pathlib import Path

import atheris

import miniflow as flow

with atheris.instrument_imports(include=["miniflow", "pickletools"]):
    import miniflow.serialization.torch_files

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import torch_archives

MEMORY_CAP = 2 << 30
LIMITS = ["-timeout=5", "-rss_limit_mb=1024", "-max_len=2048"]


def load(data: bytes) -> None:
    contents = data if data.startswith(b"PK") else torch_archives.archive(data)
    try:
        loaded = flow.load(io.BytesIO(contents), map_location="cpu")
    except flow.ArgumentError:
        return
    for x in loaded.values() if isinstance(loaded, dict) else [loaded]:
        if isinstance(x, flow.Tensor) and x.numel() < 1 << 16:
            x.clone()


def main() -> None:
    corpus, varied = Path(sys.argv[1]), torch_archives.varied()
    corpus.mkdir(exist_ok=True)
    for number, value in enumerate([varied, *varied.values()]):
        (corpus / f"pickle-{number}").write_bytes(torch_archives.spelled(value) + b".")
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        contents = torch_archives.archive(torch_archives.tensor(), None, method)
        (corpus / f"zip-{method}").write_bytes(contents)
    for member in (*vars(zipfile.ZipFile).values(), *vars(zipfile.ZipExtFile).values()):
        if hasattr(member, "__code__"):
            atheris.instrument_func(member)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    atheris.Setup([*sys.argv, *LIMITS], load)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
