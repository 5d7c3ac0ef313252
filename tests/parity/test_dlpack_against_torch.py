"""Tensors that cross to PyTorch and back without a copy."""

import contextlib

import pytest
import torch
from table import ALL

import miniflow as flow


@pytest.fixture(autouse=True)
def torch_has_the_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")


@pytest.mark.parametrize("dtype", ALL)
@pytest.mark.parametrize(("lender", "borrower"), [(flow, torch), (torch, flow)])
def test_both_see_the_same_memory(lender, borrower, dtype, device):
    x = (lender.arange(24, device=device) % 5).to(getattr(lender, dtype)).view(4, 6)
    for view in (x, x.t(), x[1:, 1::2], x[2, 3], x[:0]):
        for source in (view, lender.utils.dlpack.to_dlpack(view)):
            y = borrower.from_dlpack(source)
            assert (y.dtype, y.device.type) == (getattr(borrower, dtype), device)
            assert y.tolist() == view.tolist()
            assert not view.numel() or y.data_ptr() == view.data_ptr()
    assert not borrower.from_dlpack(x).zero_().sum().item()
    assert not x.sum().item()


def slowly(fw, device):
    """A tensor that ends at 40, after enough queued work for a missing wait to show."""
    x = fw.zeros(2**26 if device == "cuda" else 8, device=device)
    for _ in range(40):
        x.add_(1)
    return x


def torch_stream(device, is_own):
    own = device == "cuda" and is_own
    return torch.cuda.stream(torch.cuda.Stream()) if own else contextlib.nullcontext()


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize(("lender", "borrower"), [(flow, torch), (torch, flow)])
def test_streams_are_ordered_at_both_ends_of_a_loan(lender, borrower, own_stream, device):
    with torch_stream(device, own_stream):
        for _ in range(3):  # the first round also compiles, which hides races
            y = borrower.from_dlpack(slowly(lender, device))
            total = y.clone()
            for _ in range(19):
                total.add_(y)
            del y
            lender.zeros(total.shape[0], device=device)  # may take the same block again
            assert (total.amin().item(), total.amax().item()) == (800, 800)
