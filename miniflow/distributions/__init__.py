"""The one distribution that language models sample from."""

from miniflow.distributions.categorical import Categorical

__all__ = ["Categorical"]
