"""Module and the layers. The files have PyTorch's names, since models import from them."""

import typing

from miniflow.nn.modules.activation import *
from miniflow.nn.modules.attention import *
from miniflow.nn.modules.batchnorm import *
from miniflow.nn.modules.container import *
from miniflow.nn.modules.conv import *
from miniflow.nn.modules.dropout import *
from miniflow.nn.modules.flatten import *
from miniflow.nn.modules.fold import *
from miniflow.nn.modules.linear import *
from miniflow.nn.modules.loss import *
from miniflow.nn.modules.module import *
from miniflow.nn.modules.normalization import *
from miniflow.nn.modules.padding import *
from miniflow.nn.modules.pooling import *
from miniflow.nn.modules.sparse import *
from miniflow.nn.modules.transformer import *
from miniflow.nn.modules.upsampling import *

if not typing.TYPE_CHECKING:  # the classes alone, or this package's `utils` would hide nn.utils
    __all__ = [name for name in dir() if name[0].isupper()]
