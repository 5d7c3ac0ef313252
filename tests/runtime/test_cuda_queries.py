"""Events, device properties and the memory counters."""

import pytest
from harness import needs_gpu

import miniflow as flow
from miniflow import cuda

COUNTERS = [
    cuda.memory_allocated,
    cuda.max_memory_allocated,
    cuda.memory_reserved,
    cuda.max_memory_reserved,
]


@pytest.mark.skipif(cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_device_the_counters_are_zero_and_the_rest_raises():
    cuda.reset_peak_memory_stats()
    assert [counter() for counter in COUNTERS] == [0, 0, 0, 0]
    for needs_one in (cuda.get_device_properties, cuda.mem_get_info, cuda.Event().record):
        with pytest.raises(RuntimeError, match="cuda is not available"):
            needs_one()


@needs_gpu
def test_cuda_properties_and_counters():
    properties, (free, total) = cuda.get_device_properties(0), cuda.mem_get_info()
    assert (properties.major, properties.minor) == cuda.get_device_capability()
    assert properties.name == cuda.get_device_name() and properties.multi_processor_count > 1
    assert 0 < free <= total == properties.total_memory
    x = flow.empty(1 << 26, device="cuda")
    del x
    cuda.empty_cache()
    allocated, most_allocated, reserved, most_reserved = (counter() for counter in COUNTERS)
    assert most_allocated >= allocated + (1 << 28) and most_reserved >= reserved + (1 << 28)
    cuda.reset_peak_memory_stats()
    assert cuda.max_memory_reserved() == cuda.memory_reserved()


@needs_gpu
def test_cuda_events_mark_work_in_order():
    first, second, third = events = [cuda.Event(enable_timing=True) for _ in range(3)]
    x, untimed = flow.randn(2048, 2048, device="cuda"), cuda.Event(blocking=True)
    with pytest.raises(RuntimeError, match="record both"):
        first.elapsed_time(second)
    for event in (*events, untimed):
        x @ x
        event.record()
    untimed.synchronize()
    assert third.query() and 0 < first.elapsed_time(second) < first.elapsed_time(third)
    with pytest.raises(RuntimeError, match="enable_timing"):
        first.elapsed_time(untimed)
    with pytest.raises(flow.TracingError, match="Event"):
        flow.compile(lambda x: first.record(), fullgraph=True)(x)


def test_a_later_download_gives_the_values_of_its_time(device):
    x = flow.arange(12.0, device=device).view(3, 4).requires_grad_()
    wanted = [x * 2, x.t(), x[1], x[:0], x.sum(), x.bfloat16(), x > 5]
    downloads = list(map(cuda.download_later, wanted))
    busy = flow.randn(512, 512, device=device)
    for _ in range(8):
        busy = (busy @ busy).tanh()
    for download, expected in zip(downloads, wanted):
        found = download()
        assert (found.device.type, found.dtype, found.requires_grad) == (
            "cpu",
            expected.dtype,
            False,
        )
        assert flow.equal(found, expected.cpu())


def test_a_later_download_refuses_what_it_cannot_give(device):
    x = flow.ones(3, device=device)
    download = cuda.download_later(x)
    x[1:].add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        download()
    with pytest.raises(TypeError, match="download_later"):
        cuda.download_later([1.0])
    with pytest.raises(flow.TracingError, match="download_later"):
        flow.compile(cuda.download_later, fullgraph=True)(x)
    with pytest.raises(IndexError, match="7"):
        cuda.download_later(x[flow.tensor([7], device=device)])()
    assert cuda.download_later(x)().tolist() == [1, 2, 2]
