"""Real checkpoints, and tiny random ones with gradients, against transformers."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from tiny_models import sample_text
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import miniflow as flow
from miniflow.cli import main
from miniflow.models import T5, from_pretrained, lora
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
GPT2 = {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 64, **NO_DROPOUT}
GROUPED = LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 7}
GROUPED |= {"num_hidden_layers": 3, "max_position_embeddings": 256}
WINDOWED = GROUPED | {"sliding_window": 6, "use_sliding_window": True}
GEMMA = GROUPED | {"head_dim": 16, "sliding_window": 6, "sliding_window_pattern": 2}
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 300.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
TINY = {
    "gpt2": ("gpt2", GPT2),
    "gpt2-by-depth": ("gpt2", GPT2 | {"scale_attn_by_inverse_layer_idx": True, "pad_token_id": 7}),
    "llama3": ("llama", GROUPED | {"rope_parameters": LLAMA3}),
    "llama-linear": ("llama", GROUPED | {"rope_parameters": LINEAR}),
    "llama-yarn": ("llama", GROUPED | {"rope_parameters": YARN}),
    "mistral": ("mistral", GROUPED | {"sliding_window": 6, "head_dim": 8}),
    "qwen2": ("qwen2", WINDOWED | {"max_window_layers": 1}),
    "qwen3": ("qwen3", WINDOWED | {"max_window_layers": 2, "head_dim": 16, "attention_bias": True}),
    "smollm3": ("smollm3", WINDOWED | {"no_rope_layer_interval": 2}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"query_pre_attn_scalar": 24, "final_logit_softcapping": 2.0, "rope_scaling": LINEAR},
    ),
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


def both_logits(ours, theirs, ids, mask=None, **others):
    """At the positions that are not padding."""
    inputs = {"input_ids": ids} | ({} if mask is None else {"attention_mask": mask}) | others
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


def saved_tiny_model(family, folder):
    model_type, sizes = copy.deepcopy(TINY[family])
    torch.manual_seed(0)
    tokens = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **tokens, **sizes)
    loader = AutoModelForSeq2SeqLM if model_type == "t5" else AutoModelForCausalLM
    theirs = loader.from_config(config)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(folder, max_shard_size="20KB")
    assert (folder / "model.safetensors.index.json").exists()
    return theirs


IDS = np.random.default_rng(1).integers(3, 50, (2, 30))
DECODERS = [family for family, (model_type, _) in TINY.items() if model_type != "t5"]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", TINY)
def test_gradients_of_a_tiny_model(family, padded, tmp_path, device):
    theirs = saved_tiny_model(family, tmp_path)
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
    exported = reference(ours, tmp_path / "exported")
    assert type(exported) is type(theirs)
    assert exported.config.pad_token_id == theirs.config.pad_token_id
    assert_near(*both_logits(ours, exported, ids))


@pytest.mark.parametrize("family", DECODERS)
def test_greedy_tokens_and_given_positions(family, tmp_path, device):
    """The prompts are shorter and longer than a window, and the new tokens go well past it."""
    theirs = saved_tiny_model(family, tmp_path).eval()
    ours = from_pretrained(tmp_path, device=device)
    theirs.generation_config.eos_token_id = theirs.generation_config.pad_token_id = None
    prompts = [IDS[0, :3].tolist(), IDS[1, :11].tolist()]
    expected = [
        theirs.generate(torch.tensor([row]), max_new_tokens=20, do_sample=False)[0, -20:].tolist()
        for row in prompts
    ]
    assert ours.generate(prompts, 20, temperature=0, end_tokens=()) == expected
    for positions in (np.arange(9, 39)[None], IDS):
        assert_near(*both_logits(ours, theirs, IDS, position_ids=positions))
    assert_near(*both_logits(ours, theirs, IDS, logits_to_keep=np.array([4, 0, 9])))


WITHOUT_ROPE = {"rope_parameters": ...}
WITHOUT_TYPES = {"layer_types": ...}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"num_attention_heads": 4}),
        ("gpt2", {"n_head": ..., "num_attention_heads": 8, "n_embd": ..., "hidden_size": 32}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
        ("t5", {"num_heads": ..., "num_attention_heads": 2, "d_kv": ..., "head_dim": 16}),
        ("llama3", {"rope_scaling": LINEAR}),
        ("llama3", {"rope_scaling": {"rope_type": "default", "rope_theta": 9.0}}),
        ("llama3", {"rope_scaling": None, "rope_theta": 7.0}),
        ("llama3", {"original_max_position_embeddings": 16}),
        (
            "llama3",
            WITHOUT_ROPE | {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 40},
        ),
        ("llama3", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 4, "beta_slow": 2}}),
        ("llama3", {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}}),
        ("llama3", {"rope_parameters": YARN | {"attention_factor": 1.5, "factor": None}}),
        ("llama3", {"rope_parameters": {"rope_type": "yarn", "factor": 3.0}}),
        ("mistral", {"sliding_window": None, "attention_bias": True}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("qwen2", WITHOUT_TYPES | {"use_sliding_window": False}),
        ("qwen2", WITHOUT_TYPES | {"max_window_layers": 0, "rope_scaling": YARN}),
        ("qwen3", WITHOUT_TYPES | WITHOUT_ROPE),
        (
            "smollm3",
            WITHOUT_TYPES | WITHOUT_ROPE | {"no_rope_layers": ..., "no_rope_layer_interval": 3},
        ),
        ("smollm3", {"no_rope_layers": [0, 1, 0], "use_sliding_window": False}),
        ("gemma3", WITHOUT_ROPE | WITHOUT_TYPES | {"sliding_window_pattern": 3}),
        (
            "gemma3",
            WITHOUT_ROPE
            | {"rope_theta": 90.0, "rope_local_base_freq": 8.0, "rope_scaling": LINEAR},
        ),
        ("gemma3", {"rope_parameters": {"full_attention": YARN, "sliding_attention": LINEAR}}),
        ("gemma3", {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": ...}),
        ("gemma3", {"layer_types": ["full_attention"] * 3, "rope_parameters": ...}),
    ],
)
def test_a_config_means_what_it_means_to_transformers(family, changes, tmp_path):
    """`...` removes a key."""
    saved_tiny_model(family, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps({k: x for k, x in config.items() if x != ...}))
    ours = from_pretrained(tmp_path)
    theirs = reference(ours, tmp_path)
    assert_near(*both_logits(ours, theirs, IDS))
    ours.save_pretrained(tmp_path / "exported")
    exported = reference(ours, tmp_path / "exported")
    assert type(exported) is type(theirs)
    assert_near(*both_logits(ours, exported, IDS))


@pytest.mark.parametrize("family", ["gpt2", "llama-options", "qwen2", "gemma3"])
def test_lora_against_peft(family, tmp_path, device):
    saved_tiny_model(family, tmp_path)
    ours = from_pretrained(tmp_path, device=device).add_lora(3, alpha=5)
    trained = [p for p in ours.parameters() if p.requires_grad]
    for p in trained:
        flow.nn.init.normal_(p, std=0.1)
    ours.save_pretrained(tmp_path / "tuned")
    assert_near(*both_logits(ours, reference(ours, tmp_path / "tuned"), IDS))
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(
        tmp_path / "tuned/adapter", is_trainable=True
    )
    for logits in (both := both_logits(ours, theirs, IDS)):
        logits.square().sum().backward()
    assert_near(*both)
    for p in trained:
        p.data = p.grad
    gradients = lora.peft_tensors(list(lora.adapters_of(ours).values()))
    expected = {name: p.grad for name, p in theirs.named_parameters() if p.requires_grad}
    assert len(gradients) == len(expected)
    for name, gradient in expected.items():
        assert_near(gradients[name.replace(".default", "")], gradient, name)


def test_sampling_settings_survive_an_export(tmp_path):
    saved_tiny_model("qwen2", tmp_path)
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    settings |= {"eos_token_id": [2, 9], "pad_token_id": 5, "bos_token_id": 4}
    transformers.GenerationConfig(**settings).save_pretrained(tmp_path)
    (ours := from_pretrained(tmp_path)).save_pretrained(tmp_path / "exported")
    exported = reference(ours, tmp_path / "exported").generation_config
    assert {key: getattr(exported, key) for key in settings} == settings


def test_flan_t5_in_float16():
    prompts, name = ["Translate to German: The garden is green."], "google/flan-t5-small"
    for model in (from_pretrained(name, flow.float16), from_pretrained(name).half()):
        assert model.generate(prompts, 20, temperature=0) == ["Die Garten ist grün."]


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
