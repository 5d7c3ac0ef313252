"""Real checkpoints, and tiny random ones with gradients, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from tiny_models import sample_text
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import miniflow as flow
from miniflow.cli import main
from miniflow.models import T5, from_pretrained
from miniflow.models.export import their_tensors
from miniflow.models.t5 import bucket

PROMPTS = [
    "Translate to German: The lighthouse keeper counted 1847 ships, and wrote each name down.",
    "Once upon a time",
]
NO_DROPOUT = {"resid_pdrop": 0, "attn_pdrop": 0, "embd_pdrop": 0}
LLAMA = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
T5_SIZES = {"d_model": 24, "d_kv": 16, "d_ff": 40, "num_heads": 2, "num_layers": 2}
T5_SIZES |= {"dropout_rate": 0, "decoder_start_token_id": 0}
TINY = {
    "gpt2": ("gpt2", {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 40, **NO_DROPOUT}),
    "llama": ("llama", {**LLAMA, "num_attention_heads": 6, "num_key_value_heads": 2}),
    "llama-options": (
        "llama",
        {**LLAMA, "num_attention_heads": 2, "head_dim": 16, "attention_bias": True}
        | {"mlp_bias": True, "tie_word_embeddings": True, "rope_theta": 500.0},
    ),
    "t5": ("t5", {**T5_SIZES, "num_decoder_layers": 1}),
    "flan-t5": (
        "t5",
        {**T5_SIZES, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
}


def reference(model, source):
    loader = AutoModelForSeq2SeqLM if isinstance(model, T5) else AutoModelForCausalLM
    theirs, report = loader.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return theirs


def assert_near(ours, theirs, name="logits"):
    ours, theirs = ours.detach().cpu().numpy(), theirs.detach().numpy()
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    assert error < 1e-4, f"{name}: {error}"
    return error


def both_logits(ours, theirs, ids, mask=None):
    """At the positions that are not padding."""
    inputs = {"input_ids": ids} | ({} if mask is None else {"attention_mask": mask})
    if isinstance(ours, T5):
        inputs["decoder_input_ids"], mask = ids[:, ::-1][:, 2:].copy(), None
    device = ours.head.weight.device
    mine = ours(**{key: flow.tensor(x, device=device) for key, x in inputs.items()})
    other = theirs(**{key: torch.tensor(x) for key, x in inputs.items()}).logits
    if mask is None:
        return mine, other
    return mine[flow.tensor(mask == 1, device=device)], other[torch.tensor(mask == 1)]


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small"]
)
def test_a_real_checkpoint(name, tmp_path):
    ours = from_pretrained(name)
    theirs, tokenizer = reference(ours, name), AutoTokenizer.from_pretrained(name)
    rows = [ours.tokenizer.encode(prompt) for prompt in PROMPTS]
    assert rows == tokenizer(PROMPTS).input_ids
    with flow.no_grad(), torch.no_grad():
        print(name, assert_near(*both_logits(ours, theirs, np.array(rows[:1]))))

    greedy = {"temperature": 0, "end_tokens": ()}
    theirs.generation_config.eos_token_id = None
    expected = [
        theirs.generate(torch.tensor([row]), max_new_tokens=50, do_sample=False)[0, -50:].tolist()
        for row in rows
    ]
    assert ours.generate(rows, 50, **greedy) == expected
    assert ours.generate(rows[1:], 50, **greedy, use_cache=False) == expected[1:]
    text = tokenizer.decode(expected[0][:12], skip_special_tokens=True)
    assert ours.generate(PROMPTS, 12, **greedy)[0] == text

    ours.save_pretrained(tmp_path)
    with flow.no_grad(), torch.no_grad():
        assert_near(*both_logits(ours, reference(ours, tmp_path), np.array(rows[:1])))
    assert AutoTokenizer.from_pretrained(tmp_path)(PROMPTS).input_ids == rows


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", TINY)
def test_gradients_of_a_tiny_model(family, padded, tmp_path, device):
    model_type, sizes = TINY[family]
    torch.manual_seed(0)
    tokens = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **tokens, **sizes)
    loader = AutoModelForSeq2SeqLM if model_type == "t5" else AutoModelForCausalLM
    theirs = loader.from_config(config)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    ours = from_pretrained(tmp_path, device=device).train()

    random = np.random.default_rng(0)
    ids, mask = random.integers(3, 50, (3, 37)), np.ones((3, 37), np.int64)
    mask[1, :5] = mask[2, 30:] = 0
    mine, other = both_logits(ours, theirs, ids, mask if padded else None)
    assert_near(mine, other)
    dy = random.standard_normal(other.shape, np.float32)
    mine.backward(flow.tensor(dy, device=device))
    other.backward(torch.tensor(dy))
    gradients = their_tensors(ours.config, {name: p.grad for name, p in ours.named_parameters()})
    assert len(gradients) == len(list(theirs.parameters()))
    for name, parameter in theirs.named_parameters():
        assert_near(gradients[name], parameter.grad, name)

    ours.save_pretrained(tmp_path / "exported")
    assert_near(*both_logits(ours, reference(ours, tmp_path / "exported"), ids))


@pytest.mark.parametrize("two_way", [False, True])
@pytest.mark.parametrize(("buckets", "max_distance"), [(32, 128), (8, 10), (64, 256), (32, 100)])
def test_relative_position_buckets(buckets, max_distance, two_way):
    theirs = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    expected = theirs(torch.arange(-300, 301), two_way, buckets, max_distance).tolist()
    assert [bucket(i, buckets, max_distance, two_way) for i in range(-300, 301)] == expected


@pytest.mark.parametrize(("arch", "tokenizer"), [("gpt2", "char"), ("llama", "bpe")])
def test_transformers_loads_a_finished_run(arch, tokenizer, tmp_path):
    (text := tmp_path / "a.txt").write_bytes(sample_text(lines=400).encode())
    flags = f"--arch {arch} --tokenizer {tokenizer} --steps 5 --layers 2 --width 32 --preset nano"
    assert main(["train", "--text", str(text), "--out", str(tmp_path / "run"), *flags.split()]) == 0
    flow.use_deterministic_algorithms(False)
    ours = from_pretrained(tmp_path / "run")
    ids = AutoTokenizer.from_pretrained(tmp_path / "run")("the 猫 sat.\n").input_ids
    assert ids == ours.tokenizer.encode("the 猫 sat.\n")
    assert_near(*both_logits(ours, reference(ours, tmp_path / "run"), np.array([ids])))
