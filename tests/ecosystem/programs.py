"""Programs for PyTorch. Each returns named arrays, which must be the same under `miniflow run`.

    python programs.py FOLDER [NAME ...]

writes NAME.npz for each, or NAME.txt with the traceback. Weights come from NumPy, since the two
frameworks draw other numbers from a seed.
"""

import functools
import os
import sys
import traceback
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers as hf

PROGRAMS = {}
DEVICE = os.environ.get("PROGRAMS_DEVICE", "cpu")
torch.backends.cudnn.allow_tf32 = False
IS_MINIFLOW = "miniflow" in torch.__version__
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "vocab_size": 96}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
WHISPER = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "vocab_size": 96}
WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
WHISPER |= {"begin_suppress_tokens": None}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=96, bos_token_id=1, eos_token_id=2)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=16, patch_size=4)),
    "whisper": lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER)),
}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def compiled(function):
    """PyTorch's eager results are the reference, which spares its compiler's minutes."""
    return torch.compile(function, fullgraph=True, dynamic=False) if IS_MINIFLOW else function


def normal(name, *shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def tokens(seed, *shape):
    return torch.tensor(np.random.default_rng(seed).integers(3, 96, shape), device=DEVICE)


def filled(model):
    with torch.no_grad():
        for name, x in model.to(DEVICE).named_parameters():
            if x.requires_grad:
                x.copy_(normal(name, *x.shape) * 0.2 + ("norm" in name.lower() or "ln_" in name))
    return model.eval()


def batch(name, seed):
    ids, mask = tokens(seed, 2, 9), torch.ones(2, 9, dtype=torch.long, device=DEVICE)
    mask[1, : 1 + seed] = 0
    if name == "vit":
        return {"pixel_values": normal(str(seed), 2, 3, 16, 16), "labels": ids[:, 0] % 2}
    if name == "whisper":
        return {"input_features": normal(str(seed), 2, 8, 20), "labels": ids}
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def trained(name, is_compiled, folder):
    """Two batches, so that a graph is also replayed."""
    model, found = filled(MODELS[name]()), {}
    run = compiled(model) if is_compiled else model
    for seed in (1, 2):
        inputs = batch(name, seed)
        output = run(**inputs)
        output.loss.backward()
        kept = inputs["attention_mask"].bool() if "attention_mask" in inputs else ...
        found |= {f"loss {seed}": output.loss, f"logits {seed}": output.logits[kept]}
    grads = [x.grad.flatten() for _, x in sorted(model.named_parameters()) if x.grad is not None]
    return found | {"gradients": torch.cat(grads)}


def generated(name, is_compiled, folder):
    model, inputs = filled(MODELS[name]()), batch(name, 1)
    del inputs["labels"]
    options = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    if is_compiled:
        model.forward = compiled(model.forward)
        options |= {"cache_implementation": "static", "disable_compile": True}  # not a second time
    beams = {"num_beams": 3, "return_dict_in_generate": True, "output_scores": True}
    best = model.generate(**inputs, **options, **beams)
    greedy = model.generate(**inputs, **options)
    return {"greedy": greedy, "beams": best["sequences"], "scores": best["sequences_scores"]}


for name in MODELS:
    for suffix in ("", "_compiled"):
        PROGRAMS[f"{name}_trains{suffix}"] = functools.partial(trained, name, bool(suffix))
        if name not in ("bert", "vit"):
            PROGRAMS[f"{name}_generates{suffix}"] = functools.partial(generated, name, bool(suffix))


@program
def real_checkpoint(folder):
    """GPT-2's file has its tensors at odd offsets, and leaves out the tied head."""
    name = "distilbert/distilgpt2"
    inputs = hf.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    hf.AutoModelForCausalLM.from_pretrained(name).save_pretrained(folder, max_shard_size="200MB")
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    assert model.lm_head.weight is model.transformer.wte.weight
    text = model.generate(**inputs, max_new_tokens=6, do_sample=False)
    return {"logits": model(**inputs).logits[0, -1], "tokens": text}


@program
def rotary_tables_are_set_after_loading(folder):
    filled(MODELS["qwen3"]()).save_pretrained(folder)
    model = hf.AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE)
    return {"logits": model(tokens(0, 2, 9)).logits, **dict(model.named_buffers())}


@program
def lora_under_trainer(folder):
    import peft

    class InOrder(hf.Trainer):
        def _get_train_sampler(self, dataset):
            return torch.utils.data.SequentialSampler(dataset)

    def train(resume_from=None):
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = filled(peft.get_peft_model(filled(MODELS["qwen3"]()), config))
        arguments = hf.TrainingArguments(
            folder, per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=6,
            learning_rate=1e-2, warmup_steps=2, save_steps=3, logging_steps=1,
            use_cpu=DEVICE == "cpu", dataloader_num_workers=1, disable_tqdm=True,
        )  # fmt: skip
        model.gradient_checkpointing_enable()
        rows = [{"input_ids": row, "labels": row} for row in tokens(0, 32, 9).cpu()]
        trainer = InOrder(model, arguments, train_dataset=rows, eval_dataset=rows[:8])
        trainer.train(resume_from)
        return trainer

    def adapters(model):
        return torch.cat([x.flatten() for k, x in model.named_parameters() if "lora" in k])

    trainer = train()
    trainer.save_model(folder / "adapter")
    loaded = peft.PeftModel.from_pretrained(filled(MODELS["qwen3"]()), folder / "adapter")
    return {
        "losses": torch.tensor([x["loss"] for x in trainer.state.log_history if "loss" in x]),
        "validation": torch.tensor(trainer.evaluate()["eval_loss"]),
        "adapters": adapters(trainer.model),
        "resumed": adapters(train(str(folder / "checkpoint-3")).model),
        "merged": loaded.merge_and_unload()(tokens(1, 2, 9)).logits,
    }


@program
def einops_functions_and_layers(folder):
    import einops
    from einops.layers.torch import EinMix, Rearrange, Reduce

    model = torch.nn.Sequential(
        Rearrange("b c (h p) w -> b (h w) (p c)", p=2),
        EinMix("b t c -> b t d", "c d", "d", c=6, d=5),
        Reduce("b t d -> b d", "max"),
    )
    x = normal("x", 2, 3, 4, 5).requires_grad_()

    def functions(x):
        packed, _ = einops.pack([x, einops.repeat(x, "b c h w -> b (c 2) h w")], "b * w")
        means = einops.reduce(x, "b c h w -> b w", "mean")
        return einops.einsum(packed, means, "b n w, b w -> b n")

    y, z = filled(model)(x), compiled(functions)(x)
    (y.sum() + z.square().sum()).backward()
    return {"layers": y, "functions": z, "eager": functions(x), "gradient": x.grad}


@program
def safetensors_keeps_ties_and_dtypes(folder):
    from safetensors import torch as files

    model, other = filled(MODELS["gpt2"]()).bfloat16(), MODELS["gpt2"]().bfloat16()
    folder.mkdir()
    files.save_model(model, folder / "tied.safetensors")
    files.load_model(other, folder / "tied.safetensors")
    odd = {"flag": torch.tensor([True]), "half": torch.ones(3).half(), "none": torch.ones(0, 2)}
    kept = torch.tensor(len(files.load_file(folder / "tied.safetensors")))
    return {"head": other.lm_head.weight, "kept": kept, **files.load(files.save(odd))}


@program
def speech_features_and_added_tokens(folder):
    extractor = hf.WhisperFeatureExtractor(chunk_length=1)
    sound = extractor(normal("sound", 8000).cpu().numpy(), sampling_rate=16000, return_tensors="pt")
    added = filled(MODELS["qwen3"]()).resize_token_embeddings(4096).weight[96:]
    spread = added.std(0) / filled(MODELS["qwen3"]()).get_input_embeddings().weight.std(0)
    assert ((spread / 1e-9**0.5 - 1).abs() < 0.1).all()  # they are drawn around the old rows' mean
    return {"features": sound.input_features}


def main(folder, *names):
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    Path(folder).mkdir(exist_ok=True)
    for name in names or PROGRAMS:
        try:
            found = PROGRAMS[name](Path(folder, name))
            arrays = {key: x.detach().cpu().double().numpy() for key, x in found.items()}
            np.savez(Path(folder, f"{name}.npz"), **arrays)
        except Exception:
            Path(folder, f"{name}.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
