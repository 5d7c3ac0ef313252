"""Datasets, samplers and the DataLoader. The files have PyTorch's names."""

from miniflow.utils.data.dataloader import *
from miniflow.utils.data.dataset import *
from miniflow.utils.data.distributed import *
from miniflow.utils.data.sampler import *
