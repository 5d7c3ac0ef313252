"""The distributions that language models and policies sample from."""

from miniflow.distributions.categorical import Categorical
from miniflow.distributions.normal import Normal

__all__ = ["Categorical", "Normal"]
