"""Checkpoints: what they hold, how they are written, and what is said of bad files."""

import argparse
import io
import json
import math
import os
import pickle
import zipfile
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from harness import to_numpy
from paths import FIXTURES
from table import ALL

import miniflow as flow
from miniflow.serialization.files import SafetensorsFile

FIXTURE = FIXTURES / "checkpoint-v1.safetensors"
PLAIN = {
    "numbers": [0, -(2**70), 0.1, -0.0, math.inf, True, None],
    7: ("é\U0001f600", b"\x00\xff", ()),
    (1, "a"): {2, 3},
    "ordered": OrderedDict(b=1, a={}),
    "ours": [flow.bfloat16, flow.device("cuda:1"), flow.Size([2, 3])],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pt"


def reloaded(obj, path, **options):
    flow.save(obj, path)
    return flow.load(path, **options)


def raw_file(header, data=b"", pad=0):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + pad)
    return len(text).to_bytes(8, "little") + text + data


def test_plain_values_keep_their_types(path):
    assert repr(reloaded(PLAIN, path)) == repr(PLAIN)
    assert math.isnan(reloaded(math.nan, path))
    assert reloaded([np.float32(0.5), np.int64(3)], path) == [0.5, 3]
    state = np.random.RandomState(0).get_state()
    np.testing.assert_equal(reloaded(state, path), state)


@pytest.mark.parametrize("dtype", ALL)
def test_tensors_of_any_dtype_and_layout(dtype, device, path):
    x = (flow.randn(4, 6, device=device).abs() * 9).to(getattr(flow, dtype))
    tensors = [x, x.t(), x[1:, ::2], x[2, 3], x[:0], x[:1].expand(3, 6)]
    for loaded, saved in zip(reloaded(tensors, path), tensors, strict=True):
        assert (loaded.dtype, loaded.device, loaded.shape) == (x.dtype, x.device, saved.shape)
        np.testing.assert_array_equal(to_numpy(loaded), to_numpy(saved))
    assert flow.load(path, map_location="cpu")[0].device.type == "cpu"


def test_ties_and_parameters_are_kept(path):
    weight = flow.nn.Parameter(flow.randn(100, 100))
    loaded = reloaded({"a": weight, "b": weight, "c": weight.detach()}, path)
    assert loaded["a"] is loaded["b"] and isinstance(loaded["a"], flow.nn.Parameter)
    assert loaded["a"].requires_grad and not loaded["c"].requires_grad
    assert loaded["c"].data_ptr() == loaded["a"].data_ptr()
    assert path.stat().st_size < 41_000


def test_paths_that_spell_one_name_stay_apart(path):
    one = flow.ones(1)
    loaded = reloaded({"a.b": one, "a": {"b": one * 2}, "__metadata__": one * 3}, path)
    assert [x.item() for x in (loaded["a.b"], loaded["a"]["b"], loaded["__metadata__"])] == [
        1,
        2,
        3,
    ]


def test_a_state_dict_is_an_ordinary_safetensors_file(path):
    layer = flow.nn.Linear(2, 3)
    flow.save(layer.state_dict(), path)
    arrays = safetensors.numpy.load_file(path)
    assert sorted(arrays) == ["bias", "weight"]
    np.testing.assert_array_equal(arrays["weight"], layer.weight.numpy())


def test_streams():
    stream = io.BytesIO()
    flow.save({"x": flow.arange(3)}, stream)
    stream.seek(0)
    assert flow.load(stream, weights_only=True)["x"].add_(1).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="cut short"):
        flow.load(io.BytesIO(stream.getvalue()[:-1]))


def test_mmap_never_writes_to_the_file(path):
    mapped = reloaded(flow.ones(5), path, mmap=True)
    mapped.mul_(3)
    assert flow.load(path).tolist() == [1] * 5
    flow.save(flow.zeros(2), path)
    assert mapped.tolist() == [3] * 5


def test_map_location(path):
    flow.save([flow.ones(2)], path)
    path.write_bytes(path.read_bytes().replace(b'\\"cpu\\"', b'\\"tpu\\"'))
    with pytest.raises(RuntimeError, match="map_location='cpu'"):
        flow.load(path)
    for choice in ("cpu", flow.device("cpu"), {"tpu": "cpu"}, lambda x, saved_on: x):
        assert flow.load(path, choice)[0].tolist() == [1, 1]


@pytest.mark.parametrize("mmap", [False, True])
def test_foreign_files_with_unaligned_and_bfloat16_tensors(mmap, path):
    header = {
        "h": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]},
        "d": {"dtype": "F64", "shape": [], "data_offsets": [6, 14]},
        "e": {"dtype": "I64", "shape": [0, 2], "data_offsets": [14, 14]},
    }
    data = np.array([1.5, -2, 256], ml_dtypes.bfloat16).tobytes() + np.float64(0.1).tobytes()
    path.write_bytes(raw_file(header, data, pad=1))
    loaded = flow.load(path, mmap=mmap)
    assert loaded["h"].float().tolist() == [1.5, -2, 256]
    assert (loaded["d"].item(), loaded["e"].shape) == (0.1, (0, 2))
    assert loaded["d"].data_ptr() % 8 == 0
    assert SafetensorsFile(path).shape("h") == (3,)


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"x": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}


def archive():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as file:
        file.writestr("archive/notes.txt", "no weights")
    return stream.getvalue()


def with_metadata(version, tree):
    return raw_file({"__metadata__": {"miniflow.version": version, "miniflow.tree": tree}})


BAD_FILES = {
    "empty": (b"", "empty"),
    "cut length": (b"\x10\0\0", "cut short"),
    "cut header": (raw_file(entry())[:30], "cut short"),
    "cut data": (raw_file(entry(), bytes(7)), "cut short"),
    "huge tensor": (raw_file(entry(shape=[2**40], offsets=[0, 2**42])), "cut short"),
    "wrong size": (raw_file(entry(shape=[2**40]), bytes(8)), "header is damaged"),
    "overlap": (raw_file(entry() | {"y": entry()["x"]}, bytes(8)), "header is damaged"),
    "not an entry": (raw_file({"x": 3}), "header is damaged"),
    "not json": ((4).to_bytes(8, "little") + b"{{{{", "header is damaged"),
    "dtype": (raw_file(entry("F8_E4M3", [8]), bytes(8)), "'x' has the unsupported dtype F8_E4M3"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "LFS pointer"),
    "page": (b"\n<!DOCTYPE html><html><body>Not found</body></html>", "web page"),
    "pickle": (pickle.dumps({"weight": [1.0]}), "pickle"),
    "old pickle": (pickle.dumps({"weight": [1.0]}, 2), "pickle"),
    "zip": (archive(), "torch.save"),
    "text": (b"some notes on the model", "not a safetensors file"),
    "newer": (with_metadata("2", "1"), "format version 2"),
    "bad tree": (with_metadata("1", '{"code": "print"}'), "tree in its metadata is damaged"),
}


@pytest.mark.parametrize(("contents", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(contents, cause, path):
    path.write_bytes(contents)
    with pytest.raises(RuntimeError, match=f"checkpoint.pt: .*{cause}"):
        flow.load(path)


def test_what_would_need_pickle_is_refused(path):
    with pytest.raises(TypeError, match=r"obj\['model'\] is a Linear.*state_dict"):
        flow.save({"model": flow.nn.Linear(1, 1)}, path)
    with pytest.raises(TypeError, match=r"obj\[0\] is a Namespace"):
        flow.save([argparse.Namespace()], path)
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        flow.save(loop, path)
    assert not list(path.parent.iterdir())


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left on device")

    flow.save(1, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        flow.save(2, path)
    assert flow.load(path) == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_saving_keeps_links_and_permissions(path):
    flow.save(1, path)
    path.chmod(0o640)
    link = path.with_name("latest")
    link.symlink_to(path)
    flow.save(2, link)
    assert (link.is_symlink(), flow.load(path), path.stat().st_mode & 0o777) == (True, 2, 0o640)


def test_saving_needs_the_folder(path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        flow.save(1, path.with_name("missing") / "file")


def test_format_version_1_loads_for_ever():
    """Never write the fixture again: it stands for the files that users have."""
    loaded = flow.load(FIXTURE)
    assert repr(loaded["plain"]) == repr(PLAIN)
    model = loaded["model"]
    assert model["embed"] is model["head"]
    assert model["embed"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (model["half"].dtype, model["half"].item()) == (flow.bfloat16, 1.5)
    assert isinstance(loaded["parameter"], flow.nn.Parameter) and loaded["parameter"].requires_grad
    assert loaded["array"].dtype == np.uint32 and loaded["array"].tolist() == [1, 2**32 - 1]
