"""Writes files in the format of `torch.save`, good and bad, without PyTorch."""

import io
import pickle
import zipfile
from typing import Any, NamedTuple

import numpy as np


class Global(NamedTuple):
    name: str


class Call(NamedTuple):
    name: str
    arguments: tuple = ()


class Persistent(NamedTuple):
    identifier: Any


def spelled(value):
    """The pickle instructions that leave `value` on the stack."""
    if isinstance(value, Global):
        return b"c%s\n%s\n" % tuple(part.encode() for part in value.name.rsplit(".", 1))
    if isinstance(value, Call):
        return spelled(Global(value.name)) + spelled(value.arguments) + b"R"
    if isinstance(value, Persistent):
        return spelled(value.identifier) + b"Q"
    if isinstance(value, tuple):
        return b"(" + b"".join(map(spelled, value)) + b"t"
    if isinstance(value, list):
        return b"](" + b"".join(map(spelled, value)) + b"e"
    if isinstance(value, dict):
        return b"}(" + b"".join(spelled(k) + spelled(x) for k, x in value.items()) + b"u"
    return pickle.dumps(value, 2)[2:-1]


def storage(key="0", count=6, kind="Float", device="cpu"):
    return Persistent(("storage", Global(f"torch.{kind}Storage"), key, device, count))


def tensor(shape=(2, 3), strides=(3, 1), offset=0, requires_grad=False, **source):
    hooks = Call("collections.OrderedDict")
    arguments = (storage(**source), offset, shape, strides, requires_grad, hooks)
    return Call("torch._utils._rebuild_tensor_v2", arguments)


SIX = np.arange(6, dtype=np.float32).tobytes()


def archive(value, members=None, compression=zipfile.ZIP_STORED):
    """`value` is an object to spell, or the bytes of a whole pickle."""
    data = value if isinstance(value, bytes) else b"\x80\x02" + spelled(value) + b"."
    contents = {"data.pkl": data, "byteorder": b"little", "data/0": SIX} | (members or {})
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as file:
        for name, member in contents.items():
            file.writestr(f"archive/{name}", member)
    return stream.getvalue()


def varied():
    """An object with each kind of thing that may be loaded."""
    hooks, plain = Call("collections.OrderedDict"), tensor().arguments
    rebuild = Global("torch._utils._rebuild_tensor_v2")
    return {
        "whole": tensor(requires_grad=True),
        "column": tensor((2,), (3,), 1),
        "parameter": Call("torch._utils._rebuild_parameter", (tensor(), True, hooks)),
        "marked": Call(
            "torch._tensor._rebuild_from_type_v2",
            (rebuild, Global("torch.Tensor"), plain, {"note": 1}),
        ),
        (1, "key"): [None, True, 2**70, -0.5, "é", Call("_codecs.encode", ("\xff", "latin1"))],
        "size": Call("torch.Size", ((2, 3),)),
        "dtype": Global("torch.bfloat16"),
        "device": Call("torch.device", ("cuda", 1)),
        "set": Call("__builtin__.set", ([1, 2],)),
        "counts": Call("collections.Counter", ({3: 1},)),
        "number": Call("__builtin__.complex", (1.0, 2.0)),
    }
