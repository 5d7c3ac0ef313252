"""Errors end at the user's line."""

import os
import subprocess
import sys
import traceback

import pytest
from paths import ROOT

import miniflow as flow

SCRIPT = "import miniflow as flow\nflow.ones(2, 3) @ flow.ones(2, 3)\n"


def wrong_size(x):
    return flow.nn.Sequential(flow.nn.Linear(3, 4))(x)


def functions_in(call):
    with pytest.raises(flow.ArgumentError) as caught:
        call(flow.ones(2, 5))
    return [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]


@pytest.mark.parametrize("mode", [lambda f: f, flow.compile, flow.nn.Graph.trace])
def test_a_module_or_a_graph_hides_the_engine_unless_asked(mode, monkeypatch):
    assert "dispatch" in functions_in(mode(wrong_size))
    monkeypatch.delenv("MINIFLOW_FULL_TRACEBACK")
    found = functions_in(mode(wrong_size))
    assert found[-1] == "wrong_size" and len(found) <= 3


def run(*command):
    environment = os.environ | {"MINIFLOW_FULL_TRACEBACK": "0", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1
    return done.stdout + done.stderr


def test_an_uncaught_error_shows_only_the_users_frames():
    hint, *lines = run("-c", SCRIPT).splitlines()
    assert "MINIFLOW_FULL_TRACEBACK=1" in hint and "ArgumentError: matmul" in lines[-1]
    assert [line.strip() for line in lines if "File" in line] == [
        'File "<string>", line 2, in <module>'
    ]


def test_other_errors_are_left_alone():
    assert run("-c", "import miniflow\n1 / 0").startswith("Traceback")


def test_a_notebook_shows_only_the_users_frames(tmp_path):
    pytest.importorskip("IPython")
    text = run("-m", "IPython", f"--ipython-dir={tmp_path}", "-c", SCRIPT)
    assert "flow" in text and "matmul" in text and "dispatch" not in text
