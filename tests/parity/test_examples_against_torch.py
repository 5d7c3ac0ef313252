"""examples/gpt.py follows the same loss curve when only its import is swapped."""

from pathlib import Path

import numpy as np

SOURCE = (Path(__file__).parents[2] / "examples" / "gpt.py").read_text()


def program(source):
    names = {"__name__": "gpt"}
    exec(source, names)
    alphabet, data = names["load_text"]()
    names["torch"].manual_seed(0)
    model = names["GPT"](len(alphabet), context=32, width=64, heads=4, layers=2)
    return model, names["train"](model, data, steps=50, batch_size=8)


def test_fifty_steps_of_the_gpt():
    swapped = SOURCE.replace("\nimport miniflow as torch\n", "\nimport torch\n")
    assert "miniflow" not in swapped
    (ours, losses), (theirs, expected) = program(SOURCE), program(swapped)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    losses, expected = list(losses), list(expected)
    assert losses[-1] < losses[0] - 1
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
