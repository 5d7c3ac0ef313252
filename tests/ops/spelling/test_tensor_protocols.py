"""Printing, the default dtype, and the other corners of the Tensor type."""

import numpy as np
import pytest

import miniflow as flow


def test_printing(device):
    place = "" if device == "cpu" else ", device='cuda:0'"
    x = flow.tensor([[1.5, -2], [flow.nan, 0]], device=device, requires_grad=True)
    rows = "[[ 1.5000, -2.0000],\n        [    nan,  0.0000]]"
    assert repr(x) == f"tensor({rows}{place}, requires_grad=True)"
    long = flow.arange(2000, device=device)
    assert str(long) == f"tensor([   0,    1,    2,  ..., 1997, 1998, 1999]{place})"
    assert str(long[:0]) == f"tensor([]{place}, dtype=miniflow.int64)"


def test_a_traced_tensor_prints_its_metadata():
    printed = []
    flow.compile(lambda x: printed.append(repr(y := x.int())) or y)(flow.ones(2, 3))
    assert printed == ["tensor(..., size=(2, 3), dtype=miniflow.int32)"]


def test_the_default_dtype():
    def dtypes():
        n = flow.arange(3)
        made = [flow.ones(1), flow.tensor(1.5), flow.Tensor([1]), flow.randn(1), n * 0.5, n / n]
        return {x.dtype for x in [*made, n.exp(), flow.nn.Linear(1, 1).weight]}

    assert dtypes() == {flow.float32}
    flow.set_default_dtype(flow.float64)
    try:
        assert dtypes() == {flow.float64}
    finally:
        flow.set_default_dtype(flow.float32)
    assert dtypes() == {flow.float32}


def test_limits_are_numpys():
    for name in ("float16", "float32", "float64"):
        ours, theirs = flow.finfo(getattr(flow, name)), np.finfo(name)
        assert (ours.eps, ours.min, ours.tiny) == (theirs.eps, theirs.min, theirs.tiny)
    assert (flow.iinfo(flow.int16).min, flow.iinfo(flow.uint8).max) == (-32768, 255)


def test_the_old_constructors():
    assert flow.Tensor(2, 3).shape == (2, 3) and flow.Tensor([2, 3]).tolist() == [2.0, 3.0]
    ids = flow.LongTensor([1, 2])
    assert isinstance(ids, flow.LongTensor) and not isinstance(ids, flow.FloatTensor)
    assert ids.type(flow.FloatTensor).type() == "miniflow.FloatTensor"


def test_a_view_as_another_dtype_shares_the_bits(device):
    x = flow.ones(2, 2, device=device)
    x.view(flow.int16)[:, 1::2] = 0x4000
    assert x.tolist() == [[2, 2], [2, 2]]
    bits = flow.compile(lambda x: (x * 2).view(flow.int32) >> 23)
    assert bits(x).tolist() == [[129, 129], [129, 129]]


@pytest.mark.parametrize(("name", "reason"), [("fft", "Fourier"), ("sparse_coo_tensor", "sparse")])
def test_what_is_left_out_is_refused_by_name(name, reason):
    with pytest.raises(AttributeError, match=f"{name}.*has no {reason}"):
        getattr(flow, name)


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (flow.tensor([1, 2.001]), "1 of 2 elements .* are not close"),
        (flow.tensor([1, flow.nan]), "not close"),
        (flow.tensor([1, 2]), "dtypes .* differ"),
        (flow.tensor([[1.0, 2]]), "shapes .* differ"),
    ],
)
def test_assert_close(other, complaint):
    x = flow.tensor([1.0, 2])
    flow.testing.assert_close({"x": [x, 1.0]}, {"x": [x + 1e-6, 1.0]})
    with pytest.raises(AssertionError, match=complaint):
        flow.testing.assert_close([x], [other])


def test_a_tensor_from_tensors_and_from_token_files(device):
    losses = flow.arange(2.0, device=device)
    assert flow.equal(flow.tensor([[losses[1], 2.0]]), flow.tensor([[1.0, 2.0]]))
    assert flow.tensor(np.array([65535], np.uint16), dtype=flow.long).tolist() == [65535]


@pytest.mark.parametrize("name", ["expm1", "log1p"])
def test_functions_near_zero_keep_their_relative_accuracy(device, name):
    x = np.outer([1, -1], np.logspace(-30, -0.01, 500)).astype(np.float32)
    y = getattr(flow, name)(flow.tensor(x, device=device))
    np.testing.assert_allclose(y.cpu().numpy(), getattr(np, name)(x.astype(np.float64)), 1e-6)
