"""Models whose matrices are kept in 8 bits."""

import numpy as np
import pytest
from tiny_models import FAMILIES, logits_of, tiny_model

import miniflow as flow
from miniflow.models import from_pretrained

PROMPTS = [[5, 6, 7, 8, 9], [3]]


def rounded_to_8_bits(model):
    """Each element of a matrix moves to the nearest of its row's 255 steps."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and "positions" not in name and "relative" not in name:
            step = np.abs(values := weight.detach().cpu().numpy()).max(1, keepdims=True) / 127
            weight.detach().copy_(flow.tensor(np.round(values / step) * step))
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_the_model_with_rounded_matrices(family, device, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    expected = from_pretrained(tmp_path, device=device)
    model = from_pretrained(tmp_path, device=device, weights="int8")
    rounded_to_8_bits(expected)
    assert model.head.weight.dtype is flow.int8 and model.head.weight.device.type == device
    assert (model.head.weight is model.tokens.weight) == model.config.tied
    np.testing.assert_allclose(logits_of(model), logits_of(expected), rtol=1e-4, atol=1e-4)
    assert model.generate(PROMPTS, 9, temperature=0) == expected.generate(PROMPTS, 9, temperature=0)


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16])
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_16_bit_activations_and_a_row_of_zeros(family, dtype, device, tmp_path):
    whole = tiny_model(family)
    whole.tokens.weight.detach()[1] = 0
    whole.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, dtype, device, weights="int8")
    wanted = logits_of(whole)
    assert np.linalg.norm(logits_of(model) - wanted) < 0.15 * np.linalg.norm(wanted)
    assert len(model.generate(PROMPTS, 3)[1]) == 3


def test_what_needs_whole_matrices_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="weights must be None or \"int8\", got 'int4'"):
        from_pretrained(tmp_path, weights="int4")
    model, saved = from_pretrained(tmp_path, weights="int8"), sorted(tmp_path.iterdir())
    for refused in (lambda: model.save_pretrained(tmp_path), lambda: model.add_lora(2)):
        with pytest.raises(ValueError, match="rounded to 8 bits"):
            refused()
    assert sorted(tmp_path.iterdir()) == saved
    with pytest.raises(IndexError):
        model(flow.tensor([[-1]]))
