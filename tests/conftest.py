import os

import pytest
from harness import needs_gpu

import miniflow as flow

os.environ["MINIFLOW_VERIFY"] = "1"
flow.backends.cudnn.allow_tf32 = False  # the tolerances are float32's


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """Runs a test on the CPU, and on the GPU. Without one, that case shows as skipped."""
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    flow.manual_seed(0)
