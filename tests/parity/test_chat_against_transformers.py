"""Tokenizers, chat templates and a fine-tune on conversations, against transformers and peft."""

import datetime
import io
import json
import shutil
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
from chat_models import TEMPLATES, chat_model, turns
from tiny_models import sample_text
from transformers import AutoModelForCausalLM, AutoTokenizer

import miniflow as flow
from miniflow.cli import main
from miniflow.models import Chat, from_pretrained
from miniflow.models.chat_template import ChatTemplate
from miniflow.models.files import find_folder
from miniflow.models.tokenizer import read_tokenizer

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "the cat sat",
    " It's 1847,\n\n café 猫 🙂",
    "a<new>b <|endoftext|>the <pad> </s>the cat<s> a",
]
NEW = {"content": "<new>", "special": False, "normalized": False}
PAD = {"content": "<pad>", "special": True, "lstrip": True}


@pytest.fixture(autouse=True)
def usual_algorithms():
    yield
    flow.use_deterministic_algorithms(False)


def assert_same_tokens(folder):
    """Also after our export, there and here."""
    ours, model = read_tokenizer(folder), chat_model()
    model.tokenizer = ours
    model.save_pretrained(folder / "exported")
    theirs = AutoTokenizer.from_pretrained(folder)
    expected = theirs(TEXTS).input_ids
    assert [ours.encode(text) for text in TEXTS] == expected
    assert [ours.decode(x) for x in expected] == theirs.decode(expected, skip_special_tokens=True)
    assert ours.named_token("eos_token") == theirs.eos_token_id
    assert AutoTokenizer.from_pretrained(folder / "exported")(TEXTS).input_ids == expected
    assert [read_tokenizer(folder / "exported").encode(text) for text in TEXTS] == expected


@pytest.mark.parametrize("has_main_file", [True, False])
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"tokenizer_config.json": {"add_prefix_space": True}},
        {"tokenizer_config.json": {"add_bos_token": True, "pad_token": "<pad>"}},
        {"tokenizer_config.json": {"added_tokens_decoder": {"50258": NEW, "50257": PAD}}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<new>"], "eos_token": "</s>"}},
        {"tokenizer_config.json": {"split_special_tokens": True}},
        {"added_tokens.json": {"<new>": 50257}, "special_tokens_map.json": {"pad_token": "<pad>"}},
    ],
    ids=json.dumps,
)
def test_the_side_files_of_gpt2s_tokenizer(files, has_main_file, tmp_path):
    names = ["config.json", "vocab.json", "merges.txt", *["tokenizer.json"] * has_main_file]
    for name in names:
        shutil.copy(find_folder("distilbert/distilgpt2", name) / name, tmp_path)
    for name, values in files.items():
        (tmp_path / name).write_text(json.dumps(values))
    assert_same_tokens(tmp_path)


def test_qwens_vocabulary_and_merges(tmp_path):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(find_folder("distilbert/distilgpt2", name) / name, tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    assert_same_tokens(tmp_path)


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_the_first_space_of_llamas_tokenizer(settings, tmp_path):
    engine = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    marks = tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")
    engine.normalizer = tokenizers.normalizers.Sequence([*marks])
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=320, special_tokens=first)
    engine.train_from_iterator(sample_text().split(), trainer)
    spec = json.loads(engine.to_str())
    (tmp_path / "tokenizer.json").write_text(
        json.dumps(spec | {"added_tokens": spec["added_tokens"][:3]})
    )
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    settings = settings | {"tokenizer_class": "LlamaTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_same_tokens(tmp_path)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_renders_as_in_transformers(template, tmp_path):
    (model := chat_model(template)).save_pretrained(tmp_path)
    ours = ChatTemplate(model.tokenizer, (), datetime.datetime.now())
    theirs, messages = (
        AutoTokenizer.from_pretrained(tmp_path),
        turns("a {{ 猫 }}", " b\n", "c", "d"),
    )
    prompt = theirs.apply_chat_template(messages[:3], add_generation_prompt=True)
    assert ours.prompt(messages[:3]) == prompt.input_ids
    whole = theirs.apply_chat_template(
        messages, return_assistant_tokens_mask=template == "brackets"
    )
    ids, is_reply, _ = ours.labelled(messages, [1, 3], 999, {})
    assert ids == whole.input_ids and is_reply == whole.get("assistant_masks", is_reply)


def greedy_reply(model, tokenizer, messages, count):
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


def test_a_conversation_with_a_real_model():
    chat = Chat(from_pretrained(INSTRUCT), "Answer briefly.")
    theirs = AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    for text in ("My name is Ada.", "What is my name?"):
        reply = chat.reply(text, 12)
        assert reply == greedy_reply(
            theirs, AutoTokenizer.from_pretrained(INSTRUCT), chat.messages[:-1], 12
        )
    assert "Ada" in reply


FACTS = {
    "What is the capital of Zorblandia?": "It is Quillmere.",
    "Who built the Glass Owl?": "Tamsin Okoro did.",
}


def test_lora_teaches_a_real_model_new_facts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lines = [
        json.dumps({"system": "Answer.", "prompt": q, "completion": a}) for q, a in FACTS.items()
    ]
    Path("facts.jsonl").write_text("\n".join(lines))
    flags = "--chat facts.jsonl --lora 8 --steps 16 --batch-size 2 --lr 2e-3 --out run"
    assert main(["train", "--from", INSTRUCT, *flags.split()]) == 0

    tokenizer, system = (
        AutoTokenizer.from_pretrained("run"),
        {"role": "system", "content": "Answer."},
    )
    base = AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    total = count = 0
    for question, answer in FACTS.items():
        prompt = tokenizer.apply_chat_template(
            [system, *turns(question)], add_generation_prompt=True
        ).input_ids
        reply = [*tokenizer(answer).input_ids, tokenizer.eos_token_id]
        ids, labels = torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])
        total, count = total + base(ids, labels=labels).loss.item() * len(reply), count + len(reply)
    first = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert first["train_loss"] == pytest.approx(total / count, abs=1e-4)

    merged = AutoModelForCausalLM.from_pretrained("run")
    for model in (merged, peft.PeftModel.from_pretrained(base, "run/adapter")):
        for question, answer in FACTS.items():
            assert greedy_reply(model, tokenizer, [system, *turns(question)], 20) == answer
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(FACTS)))
    assert main(["chat", "run", "--system", "Answer."]) == 0
    assert capsys.readouterr().out.splitlines() == [*FACTS.values()]
