"""The meta device, the default device, and storages."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest

import miniflow as flow
from miniflow import nn


def layers():
    model = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 9))
    model[2].weight = model[0].weight
    model.register_buffer("table", flow.arange(4.0), persistent=False)
    return model.eval()


def test_a_model_too_large_for_memory_runs_both_ways_on_meta():
    with flow.device("meta"):
        model = nn.Sequential(nn.Linear(2**20, 2**20), nn.LayerNorm(2**20), nn.GELU())
        x = flow.randn(3, 2**20)
    for run in (model, flow.compile(model), copy.deepcopy(model)):
        y = run(x)
        y.sum().backward()
        assert y.is_meta and y.shape == (3, 2**20)
    assert model[0].weight.grad.is_meta and not flow.zeros(1).is_meta
    assert repr(x) == "tensor(..., device='meta', size=(3, 1048576))"
    with pytest.raises(flow.ArgumentError, match="one device"):
        x + flow.ones(2**20)


@pytest.mark.parametrize(
    "read",
    [
        *(flow.Tensor.item, flow.Tensor.tolist, flow.Tensor.numpy, flow.Tensor.cpu, bool),
        *(pickle.dumps, np.from_dlpack, flow.Tensor.nonzero, flow.Tensor.pin_memory),
        lambda x: flow.ones(1).copy_(x),
        lambda x: flow.save(x, io.BytesIO()),
    ],
)
def test_a_meta_tensor_has_no_values(read):
    with pytest.raises((RuntimeError, BufferError), match="meta"):
        read(flow.ones(1, device="meta"))


def test_to_empty_and_assign_give_a_meta_model_memory(device):
    source, ids = layers().to(device), flow.tensor([[1, 2, 3]], device=device)
    with flow.device("meta"):
        copied, assigned, forgotten = layers(), layers(), layers()
    copied.to_empty(device=device).load_state_dict(source.state_dict())
    assigned[1].requires_grad_(False)
    assigned.load_state_dict(source.state_dict(keep_vars=False), assign=True)
    assert copied(ids).equal(source(ids)) and assigned(ids).equal(source(ids))
    assert assigned[0].weight.data_ptr() == source[0].weight.data_ptr() and assigned.table.is_meta
    assert assigned[0].weight.requires_grad and not assigned[1].linear1.weight.requires_grad
    with pytest.warns(UserWarning, match="does nothing: pass assign=True"):
        forgotten.load_state_dict(source.state_dict())
    with pytest.raises(RuntimeError, match="no values to copy"):
        source.load_state_dict(forgotten.state_dict())
    assert source.to("meta")[0].weight.is_meta


def test_the_default_device_nests_and_belongs_to_one_thread(device):
    seen, made = [], flow.ones(2)
    flow.set_default_device("meta")
    try:
        with pytest.raises(KeyError), flow.device(device):
            assert flow.get_default_device().type == flow.tensor([1]).device.type == device
            raise KeyError
        new = [flow.eye(2), flow.randperm(3), flow.as_tensor(np.ones(2)), flow.randint(3, (2,))]
        assert all(x.is_meta for x in new) and flow.get_default_device() == flow.device("meta")
        kept = [flow.zeros_like(made), made.new_ones(1), flow.Tensor(2), flow.get_rng_state()]
        assert all(x.is_cpu for x in kept) and sorted(flow.utils.data.RandomSampler("ab")) == [0, 1]
        (other := threading.Thread(target=lambda: seen.append(flow.ones(1).is_cpu))).start()
        other.join()
    finally:
        flow.set_default_device(None)
    assert seen == [True] and flow.ones(1).is_cpu
    with pytest.raises(flow.ArgumentError, match="not on mps"):
        flow.set_default_device(flow.device("mps"))


def test_a_graph_follows_the_default_device(device):
    make = flow.compile(lambda: flow.rand(3))
    for place in ("cpu", "meta", device):
        with flow.device(place):
            assert make().device.type == place


def test_storages_find_ties(device):
    x = flow.arange(12.0, device=device).view(3, 4)
    row, other = x[1].untyped_storage(), x.clone().untyped_storage()
    assert row.data_ptr() == x.data_ptr() != other.data_ptr()
    assert (row.nbytes(), len(row), x[1].storage().size(), row.device) == (48, 48, 12, x.device)
    assert flow.asarray(row[16:32], dtype=flow.float32).tolist() == [4, 5, 6, 7]
    assert flow.zeros(2, layout=x.layout).layout is flow.strided
    with pytest.raises(flow.ArgumentError, match="only layout"):
        flow.zeros(2, layout="sparse")


@pytest.mark.parametrize("start", [0, 3, 16])
def test_a_mapped_file_gives_numbers_at_any_offset(start, tmp_path):
    contents = bytes(start) + np.arange(40, dtype=np.float32).tobytes()
    (path := tmp_path / "raw").write_bytes(contents)
    mapped = flow.UntypedStorage.from_file(path, shared=False, nbytes=len(contents))
    x = flow.asarray(mapped[start:], dtype=flow.uint8).view(dtype=flow.float32)
    assert x.mul_(2).sum() == 1560 and path.read_bytes() == contents
    with pytest.raises(flow.ArgumentError, match="bytes, not"):
        flow.UntypedStorage.from_file(path, nbytes=len(contents) + 1)


def test_asarray_and_frombuffer_share_unless_they_must_copy():
    raw, array = bytearray(8), np.zeros(2, np.float32)
    flow.frombuffer(raw, dtype=flow.int16, offset=2, count=1).fill_(257)
    flow.asarray(array, copy=False).add_(1)
    flow.asarray(array, copy=True).add_(1)
    assert bytes(raw) == b"\0\0\1\1\0\0\0\0" and array.tolist() == [1, 1]
    assert flow.asarray(bytes(raw), dtype=flow.int16).tolist() == [0, 257, 0, 0]
    for source in ([1.0], bytes(raw), array):
        with pytest.raises(flow.ArgumentError, match="needs a copy"):
            flow.asarray(source, dtype=flow.float64, copy=False)
