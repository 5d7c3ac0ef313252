import struct

import pytest

import miniflow as flow

pytest.importorskip("tensorboardX", reason="needs the tensorboard extra")

from tensorboardX.proto.event_pb2 import Event

from miniflow.utils.tensorboard import SummaryWriter


def values_in(folder):
    """A record is a length, a checksum, an event and another checksum."""
    (path,) = folder.iterdir()
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        yield from ((event.step, value) for value in event.summary.value)


def test_tensors_are_logged(tmp_path, device):
    x = flow.tensor([1.5, 2.5], flow.bfloat16, device, requires_grad=True)
    with SummaryWriter(log_dir=tmp_path) as writer:
        writer.add_scalar("loss", x.sum(), global_step=7)
        writer.add_histogram("weights", x, flow.tensor(8))
        with pytest.raises(NotImplementedError, match="TorchScript"):
            writer.add_graph(flow.nn.ReLU(), x)
    (first, loss), (second, weights) = values_in(tmp_path)
    assert (first, loss.tag, loss.simple_value) == (7, "loss", 4)
    assert (second, weights.histo.min, weights.histo.max) == (8, 1.5, 2.5)
