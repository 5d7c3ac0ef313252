"""transformers, peft and einops, under `miniflow run` and without PyTorch, beside the real one.

`make ecosystem` runs this. MINIFLOW_BARE_PYTHON names the environment that has no PyTorch.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import needs_gpu
from paths import ROOT

PROGRAMS = Path(__file__).with_name("programs.py")
BARE_PYTHON = os.environ.get("MINIFLOW_BARE_PYTHON", sys.executable)
GENERATING = ("gpt2", "qwen3", "mixtral", "whisper")
DOWNLOADING = "real_checkpoint"
NAMES = [
    *(f"{x}_trains{mode}" for x in (*GENERATING, "bert", "vit") for mode in ("", "_compiled")),
    *(f"{x}_generates{mode}" for x in GENERATING for mode in ("", "_compiled")),
    DOWNLOADING,
    "rotary_tables_are_set_after_loading",
    "lora_under_trainer",
    "einops_functions_and_layers",
    "safetensors_keeps_ties_and_dtypes",
    "speech_features_and_added_tokens",
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def folders(request, tmp_path_factory):
    """Both run at once, each all the programs in one process, since imports take the most time."""
    ours, theirs = tmp_path_factory.mktemp("miniflow"), tmp_path_factory.mktemp("torch")
    names = [name for name in NAMES if request.param == "cpu" or name != DOWNLOADING]
    commands = [
        [BARE_PYTHON, "-m", "miniflow", "run", PROGRAMS, ours, *names],
        [sys.executable, PROGRAMS, theirs, *names],
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PROGRAMS_DEVICE": request.param}
    running = [subprocess.Popen(command, cwd=ROOT, env=environment) for command in commands]
    assert [process.wait() for process in running] == [0, 0]
    return ours, theirs


@pytest.mark.skipif(sys.executable == BARE_PYTHON, reason="needs MINIFLOW_BARE_PYTHON")
def test_the_environment_has_no_pytorch():
    done = subprocess.run([BARE_PYTHON, "-c", "import torch"], capture_output=True, text=True)
    assert "No module named 'torch'" in done.stderr


def test_it_also_runs_where_pytorch_is_installed(tmp_path):
    """With the mpi extra there too, libraries import their distributed parts."""
    command = [sys.executable, "-m", "miniflow", "run", PROGRAMS, tmp_path, "lora_under_trainer"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    assert [path.read_text() for path in tmp_path.glob("*.txt")] == []
    assert np.load(tmp_path / "lora_under_trainer.npz")["losses"].shape == (6,)


@pytest.mark.parametrize("name", NAMES)
def test_the_results_equal_pytorchs(name, folders, request):
    if name == DOWNLOADING and request.node.callspec.params["folders"] != "cpu":
        pytest.skip("runs on the CPU alone")
    for failure in (folder / f"{name}.txt" for folder in folders):
        assert not failure.exists(), failure.read_text()
    ours, theirs = (np.load(folder / f"{name}.npz") for folder in folders)
    assert sorted(ours) == sorted(theirs)
    for key, expected in theirs.items():
        tolerance = 2e-5 * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(ours[key], expected, 0, tolerance, err_msg=key, strict=True)
