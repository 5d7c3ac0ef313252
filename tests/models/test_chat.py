"""Chat templates, the replies in them, and conversations with a cache."""

import datetime

import pytest
from chat_models import TEMPLATES, chat_model, chat_tokenizer, turns

from miniflow.models import Chat
from miniflow.models import chat as chat_module
from miniflow.models.chat_template import ChatTemplate

pytest.importorskip("jinja2")
pytest.importorskip("tokenizers")


def template_of(source):
    return ChatTemplate(chat_tokenizer(source), (), datetime.datetime(2001, 2, 3))


def learned(source, messages, limit=999):
    template = template_of(source)
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    ids, is_reply, is_cut = template.labelled(messages, replies, limit, {})
    chosen = [token for token, flag in zip(ids, is_reply, strict=True) if flag]
    return template.tokenizer._engine.decode(chosen, skip_special_tokens=False), is_cut


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("plain", "猫 ran \n<|end|>user<|end|>"),
        ("trimming", "猫 ran<|end|>user<|end|>"),
        ("thinking", "猫 ran \n<|end|><think></think>user<|end|>"),
        ("brackets", "猫 ran \n</s>user</s>"),
    ],
)
def test_only_the_replies_and_their_end_tokens_are_learned(source, expected):
    """The replies also occur in the prompts and in the template's own words."""
    assert learned(
        source, turns("猫 ran \n", "猫 ran \n", "user", "user", "?")[: 4 + (source == "plain")]
    ) == (expected, False)


def test_replies_that_a_template_rewrites_or_adds_to():
    thoughts = turns("a", "<think>x</think>b", "c", "<think>y</think>d")
    assert learned("thinking", thoughts)[0] == "b<|end|><think>y</think>d<|end|>"
    messages = turns("a<|end|>", "", "c", "d<|end|>e")
    assert learned("plain", messages)[0] == "<|end|>d<|end|>e<|end|>"
    messages[1]["tool_calls"] = [{"name": "é"}]
    assert learned("plain", messages[:2])[0] == '{"name": "é"}<|end|>'


def test_an_end_token_is_not_looked_for_in_a_later_turn():
    source = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}{{ eos_token }}"
    assert learned(source, turns("a", "b", "c", "d"))[0] == "bd\n</s>"


def test_a_long_conversation_is_cut():
    length = len(template_of("plain").prompt(turns("a")))
    assert learned("plain", turns("a", "xyz" * 10**5), length + 2) == ("xy", True)
    assert learned("plain", turns("a", "xyz"), length + 4) == ("xyz<|end|>", False)
    assert learned("plain", turns("a" * 10**6, "b"), 100) == ("", True)


def test_the_date_is_the_given_one():
    assert template_of("trimming").render(turns("a"), {}).startswith("<s>2001")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'a.txt' %}", "no loader"),
        ("{{ 1 / 0 }}", "division"),
        ("a\n{% if %}", "line 2"),
        ("", "no chat template"),
        (TEMPLATES["trimming"], "must alternate"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_errors_are_plain(source, message):
    with pytest.raises(ValueError, match=message):
        template_of(source).prompt(turns("a") * 2)


@pytest.mark.parametrize("source", ["plain", "thinking"])
def test_a_chat_runs_only_new_tokens_and_changes_none(source, device, monkeypatch):
    monkeypatch.setattr(chat_module, "_FIRST_CAPACITY", 8)
    model, read = chat_model(source, device, context=1024, window=9, windowed_layers=(0,)), []
    chat, template = Chat(model), template_of(source)
    model.norm.register_forward_hook(lambda module, inputs, y: read.append(y.shape[1]))
    new_tokens = []
    for text in ("the cat sat on a mat " * 6, "and", "ran " * 120):
        read.clear()
        reply = chat.reply(text, 4)
        prompt = template.prompt(chat.messages[:-1])
        new_tokens.append(read[0] / len(prompt))
        options = {"temperature": 0, "use_cache": False, "end_tokens": template.end_tokens}
        assert reply == model.tokenizer.decode(model.generate([prompt], 4, **options)[0])
    assert (
        new_tokens[0] == new_tokens[2] == 1 and new_tokens[1] < 0.6
    )  # the third outgrows the cache


def test_a_full_context_drops_the_oldest_turns_and_says_so():
    chat = Chat(chat_model(context=96), "a")
    chat.messages += turns(*["the cat"] * 8)
    with pytest.warns(UserWarning, match="oldest 8 messages"):
        chat.reply("dog", 2)
    assert [message["content"] for message in chat.messages[:-1]] == ["a", "dog"]
    with pytest.raises(ValueError, match="the model takes 96"):
        chat.reply("dog " * 99)
    assert len(chat.messages) == 3


def test_a_chat_samples_as_the_model_asks():
    model = chat_model()
    assert Chat(model)._sample.temperature == 0
    model.generation_config = {"do_sample": True, "temperature": 0.6, "repetition_penalty": 1.1}
    with pytest.warns(UserWarning, match="repetition_penalty is not applied"):
        sample = Chat(model, top_p=0.5)._sample
    assert (sample.temperature, sample.top_k, sample.top_p) == (0.6, 50, 0.5)
