"""Each program in examples/, at a small size."""

import re
import runpy
from pathlib import Path

import pytest

import miniflow as flow
from miniflow.lazy.pipeline import PATTERNS

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, arguments, device):
    main = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]
    return main([*arguments.split(), "--device", device])


def test_gpt_learns(device):
    # Guessing among the alphabet's hundred or so characters costs 4.6.
    assert run("gpt", "--steps 40 --width 32 --layers 1 --context 16", device) < 3.6


def test_reverse_learns(device):
    assert run("reverse", "--steps 120 --length 5", device) > 0.95


def test_classify_learns(device):
    assert run("classify", "--epochs 5", device) > 0.95


@pytest.mark.filterwarnings("ignore:check did not run the CUDA kernel")
def test_squared_relu_mul_passes_its_check_and_trains(device, monkeypatch):
    monkeypatch.setitem(PATTERNS, "user_patterns", [])
    with flow.profiler.profile() as profile:
        assert run("squared_relu_mul", "", device) < 0.1
    calls = {row.key: row.calls for row in profile.key_averages()}
    assert device == "cpu" or min(calls["squared_relu_mul"], calls["squared_relu_mul_grad"]) > 100


def test_the_patterns_have_work_to_do_in_the_report(tmp_path, monkeypatch):
    pytest.importorskip("pygraphviz")
    monkeypatch.chdir(tmp_path)
    run("report", "", "cpu")
    stages = re.findall(r'href="#stage-\d+">(\w+) <small>', Path("report.html").read_text("utf-8"))
    assert {"activations", "rotary", "attention", "cross_entropy", "norms"} <= set(stages)


def test_vit_learns(device):
    assert run("vit", "--steps 100 --size 8 --width 32 --layers 1", device) > 0.95
