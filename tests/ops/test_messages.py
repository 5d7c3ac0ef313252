"""The messages for common mistakes say which operand is which, and what to do."""

import pytest

import miniflow as flow
import miniflow.nn.functional as F
from miniflow import nn

MISTAKES = {
    r"input, of shape \(4, 3\), has 3 features .* in_features=5": lambda x: nn.Linear(5, 2)(x),
    r"linear: .* input, of shape \(3,\)": lambda x: nn.Linear(5, 2)(x[0]),
    "float64 for the input and miniflow.float32 for the weight": lambda x: F.linear(x.double(), x),
    "float64 for the bias": lambda x: F.linear(x, x, x[:, 0].double()),
    "left operand.* last size of 3 .*right operand.* 4 rows": lambda x: x @ x,
    r"right operand, of shape \(4,\), has 4 elements": lambda x: x @ x[:, 0],
    "before the last two": lambda x: x.expand(2, 4, 3) @ x.T.expand(3, 3, 4),
    "unsqueeze": lambda x: flow.cat([x, x[0]]),
    "join them with stack": lambda x: flow.cat([x.sum(), x.sum()]),
    r"embedding: .*\.long\(\)": lambda x: F.embedding(x, x),
    "as many dims as the input": lambda x: x.gather(1, x[0].long()),
    "not contiguous.* use reshape": lambda x: x.T.view(12),
    "only one size may be -1": lambda x: x.view(-1, -1),
    r"item\(\): .* sum\(\)": lambda x: x.item(),
    r"any\(\) or all\(\)": lambda x: bool(x),
    r"with no_grad\(\)": lambda x: x.requires_grad_().add_(1),
    r"\(4, 3\) does not fit in the tensor that is written": lambda x: x[0].clone().add_(x),
    r"\.float\(\)\.mean\(\)": lambda x: x.long().mean(),
    "the mask must be a bool tensor": lambda x: x.masked_fill(x, 0),
    "3 channels, got 1 in the input": lambda x: nn.Conv2d(3, 2, 1)(x.view(1, 1, 4, 3)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_common_mistake_is_explained(message):
    with pytest.raises(RuntimeError, match=message):
        MISTAKES[message](flow.ones(4, 3))
