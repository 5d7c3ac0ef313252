"""Checkpoints as users bring them: the same model, or an error that names the file and cause."""

import json
import pickle
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import FAMILIES, logits_of, tiny_model

import miniflow as flow
from miniflow.models import from_pretrained, pretrained


class Checkpoint:
    def __init__(self, folder, family, **changes):
        self.folder, self.model = folder, tiny_model(family, **changes)
        self.model.save_pretrained(folder)
        self.config_file, self.weights_file = folder / "config.json", folder / "model.safetensors"
        self.config = json.loads(self.config_file.read_text())
        self.tensors = load_file(self.weights_file)

    def set(self, drop=(), **changes):
        config = {key: value for key, value in self.config.items() if key not in drop} | changes
        self.config_file.write_text(json.dumps(config))

    def store(self, tensors):
        save_file(tensors, self.weights_file)

    def shard(self):
        self.weights_file.unlink()
        shards = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
        index = {name: shards[i % 2] for i, name in enumerate(self.tensors)}
        for shard in shards:
            save_file(
                {k: v for k, v in self.tensors.items() if index[k] == shard}, self.folder / shard
            )
        (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        return [self.folder / shard for shard in shards]

    def loads_the_same(self):
        loaded = from_pretrained(self.folder)
        np.testing.assert_allclose(logits_of(loaded), logits_of(self.model), rtol=1e-5, atol=1e-5)
        return loaded

    def is_refused(self, *parts):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError) as raised:
            for model in ("Decoder", "T5"):  # the refusal must come before anything is allocated
                patch.setattr(pretrained, model, None)
            from_pretrained(self.folder)
        assert re.search(".*".join(parts), str(raised.value)) and "\n" not in str(raised.value)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_loads_again(tmp_path, family, tied):
    checkpoint = Checkpoint(tmp_path, family, tied=tied)
    loaded = checkpoint.loads_the_same()
    assert (loaded.head.weight is loaded.tokens.weight) == tied and not loaded.training
    assert ("lm_head.weight" in checkpoint.tensors) != tied


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16])
def test_16_bit_weights_widen_exactly(tmp_path, dtype, device):
    model = tiny_model("llama", device).to(dtype)
    model.save_pretrained(tmp_path)
    for wanted in (None, dtype):
        loaded = from_pretrained(tmp_path, dtype=wanted, device=device).state_dict()
        for name, x in model.state_dict().items():
            assert (loaded[name].dtype, loaded[name].device) == (wanted or flow.float32, x.device)
            assert loaded[name].tolist() == x.tolist()


def test_shards(tmp_path):
    checkpoint = Checkpoint(tmp_path, "llama")
    first, second = checkpoint.shard()
    checkpoint.loads_the_same()
    lost, *kept = load_file(first)
    save_file({name: checkpoint.tensors[name] for name in kept}, first)
    checkpoint.is_refused(first.name, lost)
    second.unlink()
    checkpoint.is_refused(second.name, "missing")


def test_prefixes_buffers_and_stored_heads(tmp_path):
    checkpoint = Checkpoint(tmp_path, "gpt2")
    bare = {name.removeprefix("transformer."): x for name, x in checkpoint.tensors.items()}
    buffers = {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool), "h.0.attn.masked_bias": np.array(-1e4)}
    checkpoint.store(bare | buffers | {"lm_head.weight": bare["wte.weight"]})
    loaded = checkpoint.loads_the_same()
    assert loaded.head.weight is loaded.tokens.weight
    checkpoint.store({name.replace("wte", "lm_head"): x for name, x in bare.items()})
    checkpoint.loads_the_same()


def test_a_head_of_its_own_outweighs_the_configs_tie(tmp_path):
    checkpoint = Checkpoint(tmp_path, "t5", tied=False)
    checkpoint.set(tie_word_embeddings=True)
    checkpoint.loads_the_same()


def test_stray_missing_and_quantized_tensors(tmp_path):
    checkpoint, name = Checkpoint(tmp_path, "gpt2"), "transformer.h.1.attn.c_attn.bias"
    checkpoint.store(checkpoint.tensors | {"score.weight": np.zeros(2)})
    checkpoint.is_refused("model.safetensors", "score.weight")
    checkpoint.store({key: x for key, x in checkpoint.tensors.items() if key != name})
    checkpoint.is_refused("model.safetensors", name)
    checkpoint.store(checkpoint.tensors | {name: checkpoint.tensors[name].astype(np.int8)})
    checkpoint.is_refused("model.safetensors", name, "int8")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-5], "cut short"),
        (lambda data: data[:50], "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (lambda data: b"<!DOCTYPE html><html>Not found</html>", "web page"),
        (lambda data: pickle.dumps({"weights": [1.0] * 9}, protocol=2), "pickle"),
    ],
)
def test_something_else_in_place_of_the_weights(tmp_path, spoil, cause):
    checkpoint = Checkpoint(tmp_path, "gpt2")
    checkpoint.weights_file.write_bytes(spoil(checkpoint.weights_file.read_bytes()))
    checkpoint.is_refused("model.safetensors", cause)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    checkpoint = Checkpoint(tmp_path, "llama")
    text = checkpoint.config_file.read_text().replace("\n", "\r\n")
    checkpoint.config_file.write_bytes(text.encode(encoding))
    checkpoint.loads_the_same()


def test_old_and_new_spellings_of_a_config(tmp_path):
    checkpoint = Checkpoint(tmp_path, "llama", rope_base=50.0)
    rope = {"rope_type": "default", "rope_theta": 50}
    checkpoint.set(["rope_theta", "hidden_act"], rope_parameters=rope, head_dim=None, note=[1])
    checkpoint.loads_the_same()
    checkpoint.set(["dtype"], torch_dtype="bfloat16", rope_scaling=None, eos_token_id=[3, 4])
    assert checkpoint.loads_the_same().config.end_tokens == (3, 4)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert checkpoint.loads_the_same().config.end_tokens == (7,)


@pytest.mark.parametrize(
    ("family", "changes", "parts"),
    [
        ("llama", {"model_type": "mixtral"}, ["model_type", "mixtral"]),
        ("llama", {"hidden_act": "mish"}, ["hidden_act", "mish"]),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, ["rope_scaling", "dynamic"]),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, ["rope_parameters", "llama3"]),
        ("llama", {"sliding_window": 8}, ["sliding_window", "8"]),
        ("llama", {"quantization_config": {"bits": 4}}, ["quantization_config"]),
        ("llama", {"num_key_value_heads": 3}, ["num_attention_heads .4", "num_key_value_heads .3"]),
        ("llama", {"num_key_value_heads": 4}, ["num_key_value_heads . head_dim = 16", r"\[8, 16"]),
        ("llama", {"hidden_size": "16"}, ["hidden_size", "whole number"]),
        ("llama", {"vocab_size": 2**30}, ["vocab_size = 1073741824", r"\[23, 16"]),
        ("llama", {"num_hidden_layers": 10**9}, ["num_hidden_layers 1000000000"]),
        ("llama", {"tie_word_embeddings": False}, ["tie_word_embeddings False"]),
        ("gpt2", {"n_layer": 1}, ["n_layer 1"]),
        ("gpt2", {"n_head": 5}, ["n_embd .16", "n_head .5"]),
        ("gpt2", {"is_causal": False}, ["is_causal"]),
        ("gpt2", {"num_hidden_layers": 1}, ["n_layer 1"]),
        ("llama", {"is_causal": False}, ["is_causal"]),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, ["layer_types"]),
        ("llama", {"attention_chunk_size": 4}, ["attention_chunk_size"]),
        ("llama", {"per_layer_config": {"0": {"hidden_act": "relu"}}}, ["per_layer_config"]),
        ("llama", {"rope_scaling": {"partial_rotary_factor": 0.5}}, ["partial_rotary_factor"]),
        ("llama", {"model_type": "qwen3", "num_hidden_layers": 10**9}, ["num_hidden_layers"]),
        ("llama", {"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, ["window"]),
        ("llama", {"model_type": "smollm3", "no_rope_layers": [1]}, ["no_rope_layers", "2 layers"]),
        ("llama", {"model_type": "gemma3_text", "use_bidirectional_attention": 1}, ["bidirect"]),
        ("modern", {"decoder": {"arch": "modern", "layers": "2"}}, ["layers cannot be '2'"]),
        ("t5", {"d_kv": 4}, ["num_heads . d_kv = 16", r"\[32, 16"]),
        ("t5", {"feed_forward_proj": "gated-mish"}, ["feed_forward_proj", "gated-mish"]),
    ],
)
def test_an_unsupported_or_contradictory_config(tmp_path, family, changes, parts):
    checkpoint = Checkpoint(tmp_path, family)
    checkpoint.set(**changes)
    checkpoint.is_refused("config.json", *parts)


def test_missing_and_broken_files(tmp_path):
    checkpoint = Checkpoint(tmp_path, "gpt2")
    checkpoint.weights_file.rename(tmp_path / "pytorch_model.bin")
    checkpoint.is_refused("pytorch_model.bin", "not a torch.save file")
    (tmp_path / "pytorch_model.bin").unlink()
    checkpoint.is_refused("has none of model.safetensors")
    checkpoint.config_file.write_text('{"model_type": "gpt2",}')
    checkpoint.is_refused("config.json", "not valid JSON", "line 1")
    checkpoint.config_file.unlink()
    checkpoint.is_refused("config.json", "no such file")
    with pytest.raises(ValueError, match="nowhere: no such folder"):
        from_pretrained(str(tmp_path / "nowhere"))
