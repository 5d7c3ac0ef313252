"""LoRA in Python. tests/parity holds it to peft."""

import json

import numpy as np
import pytest
from tiny_models import logits_of, tiny_model

import miniflow as flow
from miniflow.models import from_pretrained


@pytest.mark.parametrize("family", ["gpt2", "modern"])
def test_only_the_adapters_train_and_merging_keeps_the_logits(family, tmp_path, device):
    model = tiny_model(family, device)
    before, weights = logits_of(model), {p: p.detach().clone() for p in model.parameters()}
    np.testing.assert_array_equal(logits_of(model.add_lora(2)), before)
    optimizer = flow.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(2):
        model(flow.tensor([[1, 2, 3]], device=device)).square().mean().backward()
        optimizer.step()
    assert all(flow.equal(p, old) for p, old in weights.items())
    after = logits_of(model)
    assert not np.allclose(after, before, atol=0.1)

    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(logits_of(model), after)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["lora_alpha"] == 4
    for merged in (from_pretrained(tmp_path), model.merge_lora()):
        np.testing.assert_allclose(logits_of(merged), after, rtol=1e-4, atol=1e-4)
    assert all(p.requires_grad and p in weights for p in model.parameters())
    with pytest.raises(ValueError, match="holds a peft adapter"):
        from_pretrained(tmp_path / "adapter")


def test_an_adapter_never_names_its_own_merged_model_as_its_base(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    model = from_pretrained(tmp_path / "base", flow.bfloat16).add_lora(1)
    for name, base in (("tuned", str(tmp_path / "base")), ("base", None)):
        model.save_pretrained(tmp_path / name)
        settings = json.loads((tmp_path / name / "adapter/adapter_config.json").read_text())
        assert settings["base_model_name_or_path"] == base
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {flow.float32}
    assert model(flow.tensor([[1]])).dtype == flow.bfloat16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.add_lora(0), "rank"),
        (lambda model: model.add_lora(10**9), "rank"),
        (lambda model: model.add_lora(2, alpha=0), "alpha"),
        (lambda model: model.add_lora(2).add_lora(2), "already"),
        (lambda model: model.merge_lora(), "no LoRA"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny_model("llama"))
