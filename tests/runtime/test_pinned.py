"""Page-locked memory. Only a GPU reads it late, so the races are tested there."""

import pytest
from harness import needs_gpu

import miniflow as flow
from miniflow.utils.data import DataLoader, TensorDataset

HAS_GPU = flow.cuda.is_available()


def keep_the_gpu_busy():
    a = flow.ones(4096, 4096, device="cuda")
    for _ in range(20):
        a @ a


def test_pinning_keeps_values_layout_and_gradient():
    x = flow.randn(3, 5, requires_grad=True)
    pinned = x.t().pin_memory()
    assert pinned.equal(x.t()) and pinned.stride() == (1, 5) and pinned.pin_memory() is pinned
    assert pinned.is_pinned() == pinned[1:].is_pinned() == HAS_GPU
    assert not x.is_pinned() and not pinned.clone().is_pinned()
    pinned.sum().backward()
    assert x.grad.equal(flow.ones(3, 5))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_pins_its_batches(workers, device):
    values = flow.randn(10, 3)
    loader = DataLoader(TensorDataset(values), 4, num_workers=workers, pin_memory=True)
    moved = []
    for (batch,) in loader:
        assert batch.is_pinned() == HAS_GPU
        moved.append(batch.to(device, non_blocking=True))
    assert flow.cat(moved).cpu().equal(values)


@needs_gpu
def test_pinned_memory_may_change_after_a_blocking_upload():
    x = flow.ones(1 << 20).pin_memory()
    for source in (x, flow.from_numpy(x.numpy())):
        x.fill_(1)
        keep_the_gpu_busy()
        y = source.cuda()
        x.zero_()
        assert y.min().item() == 1


@needs_gpu
def test_pinned_memory_is_used_again_only_once_it_has_been_read():
    addresses = set()
    for _ in range(3):
        keep_the_gpu_busy()
        moved = []
        for value in range(4):
            x = flow.full((1 << 18,), value).pin_memory()
            addresses.add(x.data_ptr())
            moved.append(x.cuda(non_blocking=True))
            del x
        assert [(y.min().item(), y.max().item()) for y in moved] == [(v, v) for v in range(4)]
    assert len(addresses) <= 4
