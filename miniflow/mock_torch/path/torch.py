"""A spawned process inherits `sys.path` but no import hook, so its `import torch` arrives here."""

import importlib
import sys

from miniflow import mock_torch

del sys.modules[__name__]
mock_torch.enable()
importlib.import_module(__name__)  # an import gives whatever `sys.modules` holds at its end
