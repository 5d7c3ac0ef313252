"""Helpers for gradients, parameters and batches. The files have PyTorch's names."""

from miniflow.nn.utils import rnn
from miniflow.nn.utils.clip_grad import *
from miniflow.nn.utils.convert_parameters import *
