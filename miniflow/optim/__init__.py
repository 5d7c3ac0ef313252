"""Optimizers and learning-rate schedulers."""

import importlib as _importlib
import typing as _typing

from miniflow.optim import lr_scheduler
from miniflow.optim.adam import Adam, AdamW
from miniflow.optim.adaptive import Adadelta, Adagrad, RMSprop
from miniflow.optim.muon import Muon
from miniflow.optim.optimizer import Optimizer
from miniflow.optim.sgd import SGD

if _typing.TYPE_CHECKING:  # a type checker that saw __getattr__ would accept every name
    from miniflow.optim import swa_utils
else:

    def __getattr__(name):
        if name == "swa_utils":  # it is built on nn, which is built on this package
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
