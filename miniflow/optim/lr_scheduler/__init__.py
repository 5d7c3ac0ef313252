"""Learning-rate schedulers. They are plain Python: each `step` writes the groups' "lr"."""

from miniflow.optim.lr_scheduler.base import *
from miniflow.optim.lr_scheduler.oneflow import *
from miniflow.optim.lr_scheduler.schedules import *

_LRScheduler = LRScheduler  # the older name, which many scripts subclass
