import os

import pytest

import miniflow as flow

os.environ["MINIFLOW_VERIFY"] = "1"
flow.backends.cudnn.allow_tf32 = False  # the tolerances are float32's

DEVICES = ["cpu", "cuda"] if flow.cuda.is_available() else ["cpu"]


@pytest.fixture(params=DEVICES)
def device(request):
    """Runs a test on the CPU, and on the GPU wherever there is one."""
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    flow.manual_seed(0)
