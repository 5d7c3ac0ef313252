"""Small random models of each family, and a text to train on."""

import random

import miniflow as flow
from miniflow.models import T5, Decoder, DecoderConfig, T5Config

FAMILIES = ["rope", "gpt2", "llama", "modern", "t5"]
VOCAB_SIZE = 23


def tiny_model(family, device="cpu", **changes):
    """Its weights are large and all different, so that a mistake shows in the logits."""
    sizes = {"vocab_size": VOCAB_SIZE, "layers": 2, "width": 16, "heads": 4}
    if family == "t5":
        sizes |= {"decoder_layers": 2, "head_size": 8, "hidden": 24, "buckets": 8}
        sizes |= {"max_distance": 10, "dropout": 0.0, "end_tokens": ()}
        model = T5(T5Config(**sizes | changes))
    else:
        sizes |= {"context": 32, "kv_heads": 2 if family == "llama" else 4}
        model = Decoder(DecoderConfig.standard(family, **sizes | changes))
    with flow.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * flow.randn(parameter.shape)
    return model.to(device).eval()


def logits_of(model, ids=((3, 1, 4, 1, 5, 9, 2), (2, 7, 1, 8, 2, 8, 1))):
    ids = flow.tensor(ids, device=model.head.weight.device)
    extra = {"decoder_input_ids": ids[:, :5]} if isinstance(model, T5) else {}
    return model(ids, **extra).detach().cpu().float().numpy()


def sample_text(seed=0, lines=120):
    draw = random.Random(seed)
    words = ["the", "cat", "sat", "on", "a", "café", "mat", "and", "dog", "ran", "猫", "🙂"]
    return "".join(" ".join(draw.choices(words, k=6)) + ".\n" for _ in range(lines))
