"""The reader of `torch.save` files. tests/parity reads files that PyTorch itself wrote."""

import io
import pickle
import struct
import tracemalloc
import zipfile
from collections import Counter

import numpy as np
import pytest
from torch_archives import SIX, Call, Global, archive, spelled, storage, tensor, varied

import miniflow as flow


def load(contents, **options):
    return flow.load(io.BytesIO(contents), **options)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_tensors_views_and_plain_values_load(compression):
    found = load(archive(varied(), None, compression))
    assert found["whole"].tolist() == [[0, 1, 2], [3, 4, 5]] and found["whole"].requires_grad
    assert isinstance(found["parameter"], flow.nn.Parameter) and found["marked"].note == 1
    found["column"].zero_()
    assert found["parameter"].tolist() == [[0, 0, 2], [3, 0, 5]]
    assert found[1, "key"] == [None, True, 2**70, -0.5, "é", b"\xff"]
    rest = [found[key] for key in ("size", "dtype", "device", "set", "counts", "number")]
    assert rest == [(2, 3), flow.bfloat16, flow.device("cuda:1"), {1, 2}, Counter([3]), 1 + 2j]


def test_map_location_moves_storages_and_keeps_ties(device):
    contents = archive([tensor(device="cuda:7"), tensor((3,), (1,), 3, device="cuda:7")])
    with pytest.raises(flow.ArgumentError, match="pass map_location='cpu'"):
        load(contents)
    for choice in (device, {"cuda:7": device}, lambda x, saved_on: x.to(device)):
        whole, row = load(contents, map_location=choice)
        row += 1
        assert whole.device.type == device and whole.tolist() == [[0, 1, 2], [4, 5, 6]]
    assert load(contents, map_location="meta")[1].is_meta
    with pytest.raises(flow.ArgumentError, match="same dtype and size"):
        load(contents, map_location=lambda x, saved_on: x[:1])


@pytest.mark.parametrize("padding", range(0, 16, 3))
def test_writes_to_mapped_tensors_never_reach_the_file(padding, tmp_path):
    contents = archive({"x" * padding: tensor()})
    (path := tmp_path / "weights.pt").write_bytes(contents)
    (x,) = flow.load(path, mmap=True).values()
    assert x.add_(1).sum() == 21 and path.read_bytes() == contents


@pytest.mark.parametrize("weights_only", [None, False, True])
@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_other_globals_are_refused_by_name_and_never_called(weights_only, protocol, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    safe = flow.serialization.safe_globals([open])
    with safe, pytest.raises(flow.ArgumentError, match=r"names '_?io\.open', which is not allowed"):
        load(archive(pickle.dumps(Trap(), protocol)), weights_only=weights_only)
    assert not (tmp_path / "sprung").exists()


def with_size(contents, size):
    """The archive, with another expanded size declared for its last member."""
    at = contents.rindex(b"PK\x01\x02") + 24
    return contents[:at] + struct.pack("<I", size) + contents[at + 4 :]


def deflated(value, members=None):
    return archive(value, members, zipfile.ZIP_DEFLATED)


MANY = b"]q\x00(" + b"K\x01" * 2000 + b"e" + spelled(Global("builtins.set")) + b"q\x01"
BAD = {
    "does not fit in its 6": [
        archive(tensor(offset=1)),
        archive(tensor((7,), (1,))),
        archive(tensor((2, 3), (2**40, 1))),
        archive(tensor((), (), 6)),
    ],
    "must be counts": [
        archive(tensor((3,), (-1,), 2)),
        archive(tensor(offset=-1)),
        archive(tensor((1,), (2**64,))),
        archive(tensor((1,) * 65, (1,) * 65)),
        archive(tensor((2.0, 3), (3, 1))),
    ],
    "a stride for each size": [archive(tensor((6,), ()))],
    "too large": [archive(tensor((2**40, 2**40), (0, 0)))],
    "has 24 bytes, and not": [
        archive(tensor(count=2**40)),
        archive([tensor(), tensor(kind="Int")]),
    ],
    "claims more bytes": [with_size(archive(tensor(count=2**29)), 2**31)],
    "the limit for this file": [
        with_size(deflated(tensor(count=2**29)), 2**31),
        deflated(b"\x80\x02" + b"}" * (2 << 20) + b"."),
    ],
    "without 'data/1'": [archive(tensor(key="1"))],
    "little-endian": [archive(tensor(), {"byteorder": b"big"})],
    "other than deflate": [archive(tensor(), None, zipfile.ZIP_BZIP2)],
    "names 'torch.QInt8Storage'": [archive(tensor(kind="QInt8"))],
    "names 'torch.nn.Linear'": [archive(Call("torch.nn.Linear"))],
    "a class, a function or a bare storage": [
        archive(storage()),
        archive({"nested": ((Global("builtins.set"),),)}),
    ],
    "not a function": [archive(Call("torch.Tensor")), archive(Call("torch.float32"))],
    "sets the state": [
        archive(spelled(Global("torch.float32")) + spelled({"itemsize": 1}) + b"b.")
    ],
    "replaces an attribute": [
        archive(
            Call("torch._utils._rebuild_parameter_with_state", (tensor(), False, None, {key: 1}))
        )
        for key in ("_offset", "_base", "shape", "__class__")
    ],
    "a key is made of over": [archive(b"}K\x01q\x00" + b"h\x00\x86q\x00" * 60 + b"Ns.")],
    "over and over": [archive(MANY + b"h\x01h\x00\x85R" * 2000 + b".")],
    "instruction EXT1": [archive(b"\x82\x01.")],
    "damaged or cut short": [
        archive(tensor())[:-30],
        archive(tensor()).replace(SIX, SIX[::-1]),
        archive(b"\x8e" + struct.pack("<Q", 2**40)),
        archive(b"Nr\xff\xff\xff\x7fh\x00."),
        with_size(deflated(tensor(count=8)), 32),
        with_size(deflated(tensor(), {"data/0": bytes(1 << 20)}), 24),
    ],
    "a bare pickle": [pickle.dumps(0x1950A86A20F9469CFC6C, 2)],
}


@pytest.mark.parametrize(
    ("message", "contents"),
    [pytest.param(m, x, id=f"{m} {i}") for m, cases in BAD.items() for i, x in enumerate(cases)],
)
def test_bad_files_are_refused_in_little_memory(message, contents):
    load(archive(None))  # which imports the reader
    tracemalloc.start()
    try:
        with pytest.raises(flow.ArgumentError, match=f"cannot load the stream: .*{message}"):
            load(contents)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_mutated_files_load_or_are_refused():
    rng, outcomes = np.random.default_rng(0), Counter()
    sources = [spelled(varied()) + b".", archive(varied()), deflated(varied())]
    for trial in range(450):
        data = bytearray(sources[trial % 3])
        for at in rng.integers(len(data), size=rng.integers(1, 4)):
            data[at] = rng.integers(256)
        try:
            load(bytes(data) if trial % 3 else archive(bytes(data)), map_location="cpu")
            outcomes["loaded"] += 1
        except flow.ArgumentError:
            outcomes["refused"] += 1
    assert min(outcomes["loaded"], outcomes["refused"]) > 10
