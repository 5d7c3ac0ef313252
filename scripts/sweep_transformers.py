"""Tries each text architecture of transformers, with a tiny config, on PyTorch and on miniflow.

    python scripts/sweep_transformers.py record FOLDER [NAME ...]
    miniflow run scripts/sweep_transformers.py compare FOLDER [NAME ...]

`record` saves each model that PyTorch can run, with its logits, gradients and greedy tokens.
`compare` loads it with `from_pretrained`, and says whether miniflow gives the same.
"""

from __future__ import annotations

import collections
import multiprocessing
import shutil
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM
from transformers.models.auto import modeling_auto

HEADS = {
    **dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, AutoModelForCausalLM),
    **dict.fromkeys(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, AutoModelForMaskedLM),
    **dict.fromkeys(
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, AutoModelForSeq2SeqLM
    ),
}
SIZES = {
    1: "n_group topk_group mamba_n_groups n_groups n_shared_experts",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    4: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        num_decoder_layers num_encoder_layers num_attention_heads num_key_value_heads n_head n_heads
        num_heads encoder_attention_heads decoder_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_d_state state_size",
    16: """head_dim d_kv v_head_dim kv_lora_rank q_lora_rank mamba_d_head linear_key_head_dim
        d_head linear_value_head_dim mamba_chunk_size chunk_size""",
    64: """hidden_size d_model n_embd dim emb_dim embedding_size intermediate_size d_ff ffn_dim
        encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size
        attention_hidden_size ffn_hidden_size hidden_dim word_embed_proj_dim""",
    128: "mamba_d_ssm",
    320: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
# Some configs leave these as None, and their models cannot do without them.
NEEDED = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "vocab_size"}
NEEDED |= {"n_routed_experts", "n_shared_experts"}
MOST_PARAMETERS = 30_000_000
TOLERANCE = 1e-3  # of the largest logit, or of the largest gradient
SECONDS = 120


def shrunk(settings: dict[str, Any], keeps_depth: bool) -> dict[str, Any]:
    depth, tiny = settings.get("num_hidden_layers"), {}
    for name, value in settings.items():
        if isinstance(value, dict):
            value = shrunk(value, keeps_depth)
        elif keeps_depth and name == "num_hidden_layers":
            pass
        elif name == "head_dim" and "qk_rope_head_dim" in settings:
            value = TINY["qk_rope_head_dim"]
        elif name in TINY and (type(value) is int or (value is None and name in NEEDED)):
            value = min(value or TINY[name], TINY[name])
        elif str(name).endswith(("token_id", "_index")) and type(value) is int and value >= 320:
            value = 2
        elif isinstance(value, list) and len(value) == depth and not keeps_depth:
            value = value[: TINY["num_hidden_layers"]]
        tiny[name] = value
    return tiny


def results(model: Any) -> dict[str, np.ndarray[Any, Any]]:
    ids = torch.tensor(np.random.default_rng(0).integers(3, 200, (2, 12)))
    mask = torch.ones_like(ids)
    mask[1, 9:] = 0
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    logits = model.eval()(input_ids=ids, attention_mask=mask, **extra).logits[:, :9]
    logits.float().log_softmax(-1)[..., 5].mean().backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    found = {"logits": logits, "gradients": torch.cat([found[k].flatten() for k in sorted(found)])}
    if (
        model.can_generate()
        and HEADS[model.name_or_path.rpartition("/")[2]] is not AutoModelForMaskedLM
    ):
        start = {"decoder_start_token_id": 1} if extra else {}
        found["tokens"] = model.generate(ids[:1, :5], max_new_tokens=4, do_sample=False, **start)
    return {name: x.detach().float().numpy() for name, x in found.items()}


def record(name: str, folder: Path) -> str:
    default = transformers.AutoConfig.for_model(name)
    for keeps_depth in (False, True):
        try:
            config = type(default).from_dict(shrunk(default.to_dict(), keeps_depth))
            with torch.device("meta"):
                assert HEADS[name].from_config(config).num_parameters() < MOST_PARAMETERS, "large"
            torch.manual_seed(0)
            model = HEADS[name].from_config(config).float()
            for x in model.parameters():  # with a router of zeros, ties would pick the experts
                x.data += 0.02 * torch.randn_like(x)
            model.save_pretrained(folder)
            found = results(HEADS[name].from_pretrained(folder))
            assert all(np.isfinite(x).all() for x in found.values()), "not finite"
            np.savez(folder / "results.npz", **found)
            return "recorded"
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            if keeps_depth:
                raise
    raise AssertionError


def compare(name: str, folder: Path) -> str:
    found = results(HEADS[name].from_pretrained(folder))
    for key, expected in np.load(folder / "results.npz").items():
        error = np.abs(found[key] - expected).max() / np.abs(expected).max()
        if not error <= TOLERANCE:
            return f"differs: {key} by {error:.1e}"
    return "matches"


def attempt(action: Callable[[str, Path], str], name: str, folder: Path) -> str:
    try:
        return action(name, folder)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        summary = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        return f"fails: {summary} ({Path(place.filename).name}:{place.lineno})"


def main(command: str, root: str, *chosen: str) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM  # noqa: B018  (imports the shared modules once, before forking)
    action = {"record": record, "compare": compare}[command]
    names = chosen or sorted(HEADS)
    if command == "compare":
        names = [name for name in names if Path(root, name, "results.npz").exists()]
    counts: collections.Counter[str] = collections.Counter()
    for name in names:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            try:
                outcome = pool.apply_async(attempt, (action, name, Path(root, name))).get(SECONDS)
            except multiprocessing.TimeoutError:
                outcome = "fails: no answer"
        counts[outcome.partition(":")[0]] += 1
        print(f"{name}: {outcome}", flush=True)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}: {dict(counts)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
