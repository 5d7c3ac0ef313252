"""Chat templates with the habits of today's models, and a tiny model that has one."""

import functools
import json

from tiny_models import sample_text, tiny_model

from miniflow.models.tokenizer import Tokenizer, train_bpe

SPECIALS = ["<s>", "</s>", "<|start|>", "<|end|>"]
TEMPLATES = {
    # A default system message, and a line end after the end token.
    "plain": """\
{% if messages[0].role != 'system' %}<|start|>system
Be brief.<|end|>
{% endif %}
{% for m in messages %}<|start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}""",
    # A start token, the date, trimmed contents, another name for the assistant, and a check.
    "trimming": """\
{{ bos_token }}{{ strftime_now('%Y') }}
{% for m in messages %}
{% if loop.previtem and loop.previtem.role == m.role %}
{{ raise_exception('roles must alternate') }}
{% endif %}
<|start|>{{ 'model' if m.role == 'assistant' else m.role }}
{{ m.content | trim }}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>model
{% endif %}""",
    # Only the last reply keeps its reasoning, and it gets an empty one if it has none.
    "thinking": """\
{% for m in messages %}
{% set parts = m.content.split('</think>') %}
<|start|>{{ m.role }}
{% if m.role == 'assistant' and loop.last %}
{{ parts[0] if parts[1:] else '<think>' }}</think>{% endif %}
{{ parts[-1] }}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}""",
    # No prompt of its own for a reply, the tokenizer's end token, and transformers' tag.
    "brackets": """\
{{ bos_token }}{% for m in messages %}
{% if m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}{% endgeneration %}
{% else %}[INST] {{ m.content }} [/INST]{% endif %}
{% endfor %}""",
}


@functools.cache
def _spec():
    engine = train_bpe([sample_text()], 280)._engine
    engine.add_special_tokens(SPECIALS)
    return engine.to_str()


def chat_tokenizer(template="plain"):
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    settings["chat_template"] = TEMPLATES.get(template, template)
    return Tokenizer({"tokenizer.json": _spec(), "tokenizer_config.json": json.dumps(settings)})


def chat_model(template="plain", device="cpu", **changes):
    tokenizer = chat_tokenizer(template)
    sizes = {"vocab_size": tokenizer.vocab_size, "context": 256, "layers": 1}
    model = tiny_model("llama", device, **sizes | changes)
    model.tokenizer = tokenizer
    return model


def turns(*contents):
    """The user's and the assistant's, by turns."""
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]
