"""Categorical's probabilities. Its draws are multinomial's, which test_sampling.py checks."""

import numpy as np

from table import case


def last_class(given):
    def call(fw, x):
        choice = fw.distributions.Categorical(**{given: x if given == "logits" else x.exp()})
        return choice.log_prob(x.new_full((), x.shape[-1] - 1.0))

    return call


for given in ("logits", "probs"):
    case(
        f"categorical_{given}",
        last_class(given),
        lambda x: x[..., -1] - np.log(np.exp(x).sum(-1)),
        lambda draw: [draw.values([draw.integer(1, 4), draw.integer(2, 9)])],
        dtypes=("float32", "float64"),
    )
