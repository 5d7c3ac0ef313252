"""Functions under the names that `torch.special` has for them."""

from miniflow.ops.activations import sigmoid as expit
from miniflow.ops.arithmetic import erf
from miniflow.ops.composed.statistics import logsumexp
from miniflow.ops.maths import erfc, erfinv, exp2, expm1, log1p, logit, round, xlogy
from miniflow.ops.softmax import log_softmax, softmax

__all__ = [
    "erf", "erfc", "erfinv", "exp2", "expit", "expm1", "log1p", "log_softmax", "logit", "logsumexp",
    "round", "softmax", "xlogy",
]  # fmt: skip
