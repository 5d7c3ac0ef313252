"""Optimizers and learning-rate schedulers."""

from miniflow.optim import lr_scheduler
from miniflow.optim.adam import Adam, AdamW
from miniflow.optim.adaptive import Adadelta, Adagrad, RMSprop
from miniflow.optim.muon import Muon
from miniflow.optim.optimizer import Optimizer
from miniflow.optim.sgd import SGD
