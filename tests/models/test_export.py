"""`save_pretrained` saves all of a model or refuses by name, and loses nothing of a folder."""

import json

import numpy as np
import pytest
from test_pretrained import Checkpoint
from tiny_models import logits_of, tiny_model

import miniflow as flow
from miniflow import nn
from miniflow.models import RopeScaling, export, from_pretrained
from miniflow.models.tokenizer import CharTokenizer

WINDOW = {"window": 3, "windowed_layers": (0, 1)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def round_trip(model, folder):
    model.save_pretrained(folder)
    loaded = from_pretrained(folder)
    np.testing.assert_array_equal(logits_of(loaded), logits_of(model))
    return loaded


@pytest.mark.parametrize(
    ("options", "model_type"),
    [
        ({"rope_scaling": RopeScaling(kind="yarn", factor=2), "pad_token": 3}, "llama"),
        (WINDOW, "mistral"),
        (WINDOW | {"model_type": "smollm3"}, "smollm3"),
        ({"attention_bias": True, "qkv_bias_only": True}, "qwen2"),
        ({"qk_norm": True, "model_type": "llama"}, "qwen3"),
        ({"unrotated_layers": (0,)}, "smollm3"),
        ({"post_norms": True, "norm_offset": True, "scale_by_depth": True}, "miniflow"),
    ],
)
def test_a_config_is_saved_as_a_family_that_can_say_all_of_it(options, model_type, tmp_path):
    model = tiny_model("llama", **options)
    assert round_trip(model, tmp_path).config == model.config
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == model_type


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_added_tokens_and_an_untied_head_are_saved(family, tmp_path):
    model = tiny_model(family, tied=True)
    model.head.weight = nn.Parameter(flow.randn(23, 16))
    assert not round_trip(model, tmp_path).config.tied
    model.tokens, model.head = nn.Embedding(30, 16), nn.Linear(16, 30, bias=False)
    model.head.weight = model.tokens.weight
    config = round_trip(model, tmp_path).config
    assert config.tied and config.vocab_size == 30


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("probe", lambda: nn.Linear(16, 2), "no place for probe.weight, probe.bias"),
        ("head", lambda: nn.Linear(16, 23), "no place for head.bias"),
        ("head", lambda: nn.Sequential(nn.Linear(16, 23)), "no place for head.0.weight"),
        ("tokens", lambda: nn.Embedding(30, 16), r"head.weight must have the shape \(30, 16\)"),
        ("positions", lambda: nn.Embedding(64, 16), r"positions.weight .* got \(64, 16\)"),
        ("norm", nn.Identity, "has no norm.weight"),
    ],
)
def test_what_has_no_place_is_refused_by_name(name, replacement, message, tmp_path):
    model = tiny_model("gpt2")
    setattr(model, name, replacement())
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_option_that_gpt2_lacks_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="no place for logit_cap"):
        tiny_model("gpt2", logit_cap=3.0).save_pretrained(tmp_path)


def test_an_earlier_models_files_do_not_win(tmp_path):
    Checkpoint(tmp_path, "llama", end_tokens=(7,)).shard()
    for name in ("chat_template.jinja", "added_tokens.json", "notes.txt"):
        (tmp_path / name).write_text('{"old": 3}')
    model = tiny_model("gpt2")
    model.tokenizer = CharTokenizer("abc")
    loaded = round_trip(model, tmp_path)
    assert loaded.config.end_tokens == () and loaded.tokenizer.vocab_size == 3
    names = "config generation_config model notes tokenizer tokenizer_config"
    assert sorted(name.partition(".")[0] for name in contents(tmp_path)) == names.split()


def test_a_save_that_fails_changes_nothing(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path)
    before = contents(tmp_path)

    def full_disk(path, text):
        raise OSError("No space left on device")

    monkeypatch.setattr(export, "write_text", full_disk)
    with pytest.raises(OSError, match="No space"):
        tiny_model("gpt2").save_pretrained(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_tokens_sampling_settings_and_templates_survive(family, tmp_path):
    model = tiny_model(family, pad_token=5, start_token=4, end_tokens=(2, 3))
    model.tokenizer, model.generation_config = CharTokenizer("abc"), {"top_p": 0.9}
    templates = {"chat_template.jinja": "猫\n", "additional_chat_templates/tools.jinja": "b"}
    model.tokenizer.files |= templates
    loaded = round_trip(round_trip(model, tmp_path / "a"), tmp_path / "b")
    assert (loaded.config.pad_token, loaded.config.start_token) == (5, 4)
    assert loaded.config.end_tokens == (2, 3) and loaded.generation_config == {"top_p": 0.9}
    assert loaded.tokenizer.files.items() >= templates.items()
