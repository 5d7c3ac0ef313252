"""Modules, and the lazy Graph."""

import typing as _typing

from miniflow.nn import attention, functional, init, parallel, utils
from miniflow.nn.graph import Graph
from miniflow.nn.modules import *
from miniflow.nn.parameter import Buffer, Parameter

_RECURRENT = ("GRU", "GRUCell", "LSTM", "LSTMCell", "RNN", "RNNCell")

if not _typing.TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name):
        if name in _RECURRENT:
            raise AttributeError(f"nn.{name}: recurrent layers are not supported")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
