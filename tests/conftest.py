import os
import sys
from pathlib import Path

import pytest
from harness import needs_gpu
from tiny_models import sample_text

import miniflow as flow

os.environ["MINIFLOW_VERIFY"] = os.environ["MINIFLOW_FULL_TRACEBACK"] = "1"
flow.backends.cudnn.allow_tf32 = False  # the tolerances are float32's


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """Runs a test on the CPU, and on the GPU. Without one, that case shows as skipped."""
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    flow.manual_seed(0)


@pytest.fixture
def in_a_folder_with_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)  # drawing is slow
    Path("a.txt").write_bytes(sample_text().encode())
    yield
    flow.use_deterministic_algorithms(False)
