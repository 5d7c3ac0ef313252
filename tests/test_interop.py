"""DLPack, pickle and copies of tensors, and the names that only let other scripts run."""

import copy
import importlib
import operator
import pickle
import weakref

import numpy as np
import pytest
from harness import to_numpy
from table import ALL

import miniflow as flow
from miniflow.runtime import _native


def views(dtype, device):
    x = (flow.randn(4, 6, device=device).abs() * 9).to(getattr(flow, dtype))
    return [x, x.t(), x[1:, 1::2], x[2, 3], x[:0], x[:1].expand(3, 6)]


def assert_same(actual, expected):
    assert (actual.dtype, actual.device) == (expected.dtype, expected.device)
    np.testing.assert_array_equal(to_numpy(actual), to_numpy(expected), strict=True)


@pytest.mark.parametrize("dtype", ALL)
def test_capsules_share_memory(dtype, device):
    for x in views(dtype, device):
        for capsule in (flow.utils.dlpack.to_dlpack(x), x.__dlpack__(max_version=(1, 3))):
            y = flow.from_dlpack(capsule)
            assert (y.data_ptr(), y.stride()) == (x.data_ptr(), x.stride())
            assert_same(y.clone(), x)
            with pytest.raises(BufferError, match="not used yet"):
                flow.from_dlpack(capsule)


def test_dlpack_with_numpy():
    x = flow.zeros(2, 3)
    seen = np.from_dlpack(x.t())
    x[0, 2] = 5
    assert seen.tolist() == [[0, 0], [0, 0], [5, 0]]
    array = np.arange(6)
    flow.from_dlpack(array[1::2]).zero_()
    flow.from_dlpack(array, copy=True).zero_()
    assert array.tolist() == [0, 0, 2, 0, 4, 0]


@pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.2.5", reason="NumPy lacks DLPack's read-only flag"
)
def test_dlpack_says_what_may_be_written():
    x = flow.zeros(2, 3)
    np.from_dlpack(x.t())[2, 0] = 5
    np.from_dlpack(x, copy=True)[0, 0] = 1
    assert x.tolist() == [[0, 0, 5], [0, 0, 0]]
    array = np.arange(3)
    array.flags.writeable = False
    flow.from_dlpack(array).zero_()
    assert array.tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="needs a copy"):
        flow.from_dlpack(np.broadcast_to(1, 2), copy=False)


def test_lent_memory_lives_just_as_long_as_its_users():
    before = _native.live_bytes()
    array, unused = np.from_dlpack(flow.ones(1000)), flow.to_dlpack(flow.ones(1000))
    flow.zeros(1000)
    assert array.sum() == 1000
    del array, unused
    assert _native.live_bytes() == before
    array = np.ones(3)
    view, reference = flow.from_dlpack(array)[1:], weakref.ref(array)
    del array
    assert reference() is not None
    del view
    assert reference() is None


def test_what_dlpack_refuses():
    for action, message in [
        (lambda: flow.ones(1, requires_grad=True).__dlpack__(), "detach"),
        (lambda: flow.ones(1).__dlpack__(stream=5), "no stream"),
        (lambda: flow.ones(1).__dlpack__(dl_device=(8, 0)), "CPU or CUDA"),
        (lambda: flow.from_dlpack(np.ones(2, np.uint64)), "no dtype"),
        (lambda: flow.from_dlpack(np.ones(2)[::-1]), "negative strides"),
    ]:
        with pytest.raises(BufferError, match=message):
            action()
    with pytest.raises(TypeError, match="got list"):
        flow.from_dlpack([1])


@pytest.mark.parametrize("dtype", ALL)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_deep_copies_and_pickles(clone, dtype, device):
    for x in views(dtype, device):
        twin = clone(x)
        assert_same(twin, x)
        assert twin._storage is not x._storage
    parameter = flow.nn.Parameter(flow.arange(5.0, device=device)[3:])
    plain = flow.ones(2, device=device, requires_grad=True)
    for x in (parameter, plain):
        x.label = ["mine"]
        first, second = clone([x, x])
        assert first is second and type(first) is type(x) and first.requires_grad
        assert first.label == x.label and first.label is not x.label
        assert_same(first, x)


def test_a_deep_copy_keeps_views_and_gradients(device):
    x = flow.arange(6.0, device=device)
    whole, part = copy.deepcopy([x, x[1::2]])
    part.zero_()
    assert (whole.tolist(), x.sum().item()) == ([0, 0, 2, 0, 4, 0], 15)
    assert copy.copy(x).data_ptr() == x.data_ptr()
    x.requires_grad_().sum().backward()
    assert copy.deepcopy(x).grad.tolist() == [1] * 6
    with pytest.raises(RuntimeError, match="leaf"):
        copy.deepcopy(x * 2)


def test_the_names_that_scripts_expect(monkeypatch):
    for name in (
        "backends.cudnn",
        "cuda.amp",
        "distributed",
        "nn.parallel",
        "nn.utils",
        "utils.data",
    ):
        assert operator.attrgetter(name)(flow) is importlib.import_module(f"miniflow.{name}")
    monkeypatch.setattr(flow.backends.cuda.matmul, "allow_tf32", True)
    monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", True)
    flow.set_float32_matmul_precision("high")
    assert flow.get_float32_matmul_precision() == "high"
    flow.set_float32_matmul_precision("highest")
    assert flow.accelerator.is_available() == flow.cuda.is_available()
    assert not (flow.backends.mps.is_available() or flow.distributed.is_initialized())
    with flow.cuda.amp.autocast(dtype=flow.bfloat16), flow.serialization.safe_globals([dict]):
        assert flow.is_autocast_enabled("cuda")
