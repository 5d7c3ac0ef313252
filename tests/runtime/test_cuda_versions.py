"""Which drivers and which of NVIDIA's packages go together."""

import importlib.util
import re

import pytest
from paths import ROOT

from miniflow.runtime.cuda import loader

driver = pytest.importorskip("cuda.bindings.driver")
nvrtc = pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.parametrize(
    ("supported", "bindings", "compiler", "reason"),
    [
        (13000, 13000, 13, None),
        (13000, 12090, 12, None),
        (12040, 12090, 12, None),
        (12080, 13000, 12, r"supports CUDA 12, and the packages need 13.*\[cuda12\]"),
        (12080, 12090, 13, "supports CUDA 12, and the packages need 13"),
        (11080, 12090, 12, "supports CUDA 11; CUDA 12"),
        (13000, 12090, None, r"NVRTC is missing.*\[cuda12\]"),
        (13000, 13000, None, r"NVRTC is missing.*\[cuda\]"),
    ],
)
def test_the_driver_must_support_the_packages(supported, bindings, compiler, reason, monkeypatch):
    from cuda import pathfinder

    def load(name):
        if compiler is None:
            raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(driver, "cuInit", lambda flags: (0,))
    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, supported))
    monkeypatch.setattr("miniflow.runtime.cuda.gpus.usable_ordinals", lambda: [0])
    monkeypatch.setattr(driver, "CUDA_VERSION", bindings)
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, compiler, 0))
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", load)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)
    count, found = loader.probe.__wrapped__()
    assert count == 1 if reason is None else not count and re.search(reason, found)


@pytest.mark.kernels
def test_the_bindings_have_every_name_that_we_use():
    """Without a GPU no call of the driver runs, so nothing else would miss one."""
    source = "".join(path.read_text("utf-8") for path in (ROOT / "miniflow").rglob("*.py"))
    names = set(re.findall(r"\b(?:cu|driver)\.((?:cu|CU)\w+)(?:\.(CU\w+))?", source))
    assert len(names) > 30
    for name, member in names:
        assert hasattr(driver, name) and (not member or hasattr(getattr(driver, name), member))
