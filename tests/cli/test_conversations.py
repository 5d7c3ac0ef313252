"""`miniflow train --chat`, with and without LoRA, and `miniflow chat`."""

import collections
import gzip
import io
import itertools
import json
import random
import signal
from pathlib import Path

import numpy as np
import pytest
from chat_models import chat_model, turns
from test_cli import before_step, metrics, outcome, refusal

import miniflow as flow
from miniflow.cli import main
from miniflow.cli.conversations import Conversations
from miniflow.cli.packing import Example, PackedCorpus
from miniflow.models import Chat, from_pretrained

pytest.importorskip("jinja2")
pytest.importorskip("tokenizers")

PAIRS = [("the cat", "sat"), ("a dog", "ran and ran and ran 🙂"), ("猫", "café"), ("on", "a mat")]


def write_lines(records, name="c.jsonl"):
    Path(name).write_text(
        "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in records), "utf-8"
    )


@pytest.fixture(autouse=True)
def with_a_model_and_conversations(in_a_folder_with_a_text):
    chat_model(context=64).save_pretrained("base")
    write_lines({"messages": turns(*pair)} for pair in PAIRS)


def tune(flags="", device="cpu"):
    given = "--from base --chat c.jsonl --out run --steps 4 --lr 0.02 --precision float32"
    return main(f"train {given} --device {device} {flags}".split())


def read(name="c.jsonl"):
    return Conversations([name], None, Path("run"))


@pytest.mark.parametrize("options", [{}, {"window": 30, "windowed_layers": (0,)}])
def test_the_loss_is_the_mean_over_the_replies_tokens_however_they_are_batched(options, device):
    """Without a window, the conversations of a pass share their system message."""
    chat_model(context=64, **options).save_pretrained("base")
    model, losses = from_pretrained("base"), []
    for question, answer in PAIRS:
        prompt = Chat(model)._template.prompt(turns(question))
        ids = flow.tensor([prompt + model.tokenizer.encode(answer + "<|end|>")])
        logits = model(ids)[0, len(prompt) - 1 : -1]
        losses += flow.nn.functional.cross_entropy(
            logits, ids[0, len(prompt) :], reduction="none"
        ).tolist()
    runs = {"a": "--batch-size 4", "b": "--batch-size 1 --accumulate 4 --mode eager"}
    runs |= {} if options else {"c": "--batch-size 2 --accumulate 2"}
    for name, flags in runs.items():
        assert tune(f"{flags} --out {name}", device) == 0
        first, last = ([line["train_loss"], line["val_loss"]] for line in metrics(name))
        assert first == pytest.approx([np.mean(losses)] * 2, abs=1e-5)
        assert last == pytest.approx(
            [metrics("a")[1][key] for key in ("train_loss", "val_loss")], abs=1e-4
        )
        assert last[1] < first[1] - 0.5
    assert from_pretrained("a").config.end_tokens[-1] == model.tokenizer.encode("<|end|>")[0]


def test_a_lora_run_resumes_bit_for_bit_and_leaves_the_adapter(device, capsys):
    flags = "--lora 2 --batch-size 2 --dropout 0.1"
    assert tune(f"{flags} --out unbroken", device) == 0
    with before_step(1, lambda: signal.raise_signal(signal.SIGTERM)):
        assert tune(flags, device) == 143
    assert from_pretrained("run").state_dict().keys() == from_pretrained("base").state_dict().keys()
    assert "--lora 3 (it has 2)" in refusal(capsys, tune("--resume --lora 3", device))
    write_lines([{"messages": turns("a", "b")}], "other.jsonl")
    assert "not the --chat" in refusal(capsys, tune("--resume --chat other.jsonl", device))
    Path("base").rename("gone")
    assert main(["train", "--out", "run", "--resume", "--device", device]) == 0
    assert outcome() == outcome("unbroken")
    adapters = [Path(run, "adapter/adapter_model.safetensors") for run in ("run", "unbroken")]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()
    tuned, base = (from_pretrained(name).state_dict() for name in ("run", "gone"))
    changed = [name.split(".")[-2] for name in base if not flow.equal(base[name], tuned[name])]
    assert changed == ["qkv", "out", "up", "down"]
    assert tune("--from gone --overwrite --mode eager --steps 1", device) == 0
    assert not Path("run/adapter").exists()


def test_every_form_of_a_line_and_of_a_file_gives_the_same_conversation():
    question, parts = "a\n\nb\u2028", [{"type": "text", "text": "c"}]
    records = [
        {"messages": turns(question, "c"), "prompt": "unused", "id": 7},
        {
            "messages": [
                turns(question)[0] | {"name": None},
                {"role": "assistant", "content": parts},
            ]
        },
        {"prompt": question, "completion": "c", "messages": None},
        {"prompt": turns(question), "completion": turns("", "c")[1:]},
        {"instruction": "a", "input": "b\u2028", "output": "c"},
        {"instruction": question, "input": "", "output": "c"},
        {"instruction": question, "output": "c"},
    ]
    write_lines(records)
    assert [each[1:] for each in read().all] == [(turns(question, "c"), [1], {})] * len(records)
    text = "\r\n" + Path("c.jsonl").read_text("utf-8").replace("\n", "\r\n \r\n").rstrip()
    for encoding in ("utf-8-sig", "utf-16"):
        Path("c.jsonl.gz").write_bytes(gzip.compress(text.encode(encoding)))
        assert read("c.jsonl.gz").digest == read().digest


def test_replies_in_a_prompt_or_without_weight_are_not_learned():
    messages = turns(*"abcdef")
    messages[3]["weight"] = 0
    write_lines([{"system": "s", "prompt": messages[:3], "completion": messages[3:]}])
    assert read().all[0].replies == [6]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "completion": "b"', "not valid JSON"),
        ('[{"prompt": "a", "completion": "b"}]', "one whole object"),
        ('{"question": "a"}', '"question"'),
        ('{"prompt": "a", "completion": 4}', '"completion" must be a string'),
        ('{"messages": []}', "a list of messages"),
        ('{"messages": ["a"]}', "message 1: expected an object"),
        ('{"messages": [{"role": "human", "content": "a"}]}', '"human"'),
        ('{"messages": [{"role": "assistant"}]}', '"content" must be a string'),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', 'type "text"'),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no reply"),
        ('{"prompt": "\\ud83d", "completion": "b"}', "not valid Unicode"),
    ],
)
def test_a_bad_line_is_named_by_its_number(line, message, capsys):
    Path("c.jsonl").write_text('{"prompt": "a", "completion": "b"}\n\n' + line)
    error = refusal(capsys, tune())
    assert "c.jsonl, line 3: " in error and message in error and not Path("run").exists()


def test_cut_and_dropped_conversations_are_counted(capsys):
    pairs = [("a", "b"), ("a", "b" * 99), ("a" * 99, "b"), ("a", "b" * 99)]
    write_lines({"messages": turns(*pair)} for pair in pairs)
    assert tune("--mode eager --steps 1") == 0
    report = capsys.readouterr().out
    assert "4 conversations, 2 cut to --context 64, 1 dropped" in report and "line 3" in report
    assert "4 dropped" in refusal(capsys, tune("--context 8 --out other"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--chat c.jsonl", "comes with --from"),
        ("--lora 2", "goes with --from"),
        ("--from base --lora 17", "rank must be from 1 to"),
        ("--from base --chat c.jsonl --text a.txt", "--chat or --text"),
        ("--from base --chat c.jsonl --batch-size 2000000000", "GiB of memory"),
    ],
)
def test_flags_that_do_not_go_together(flags, message, capsys):
    assert message in refusal(capsys, main(f"train {flags}".split()))


@pytest.mark.parametrize(("size", "rows"), [(1, 1), (4, 1), (8, 4)])
def test_an_epoch_has_each_conversation_once_in_few_shapes_with_little_padding(size, rows):
    draw = random.Random(0)
    lengths = [int(draw.lognormvariate(4.5, 0.5)) for _ in range(269)]
    examples = [
        Example(np.full(n, i, np.int32), np.arange(n // 2, n - 1)) for i, n in enumerate(lengths)
    ]
    corpus = PackedCorpus(examples, rows)
    updates = list(itertools.islice(corpus.updates(size, 0, 0), 256 // size))
    seen = collections.Counter(
        x.tokens[0] for update in updates for row in update for x in row.examples
    )
    held_out = [example.tokens[0] for example in corpus.validation]
    assert sorted([*seen.elements(), *held_out]) == list(range(269)) and len(held_out) == 13
    batches = list(itertools.islice(corpus.batches(size, 0, 0, "cpu"), 256 // size))
    assert len({(batch[0].shape, batch[3].shape) for batch in batches}) <= 4
    padded = sum(batch[0].numel() for batch in batches)
    assert padded < (1.15 if size == 4 else 1.5) * sum(lengths[i] for i in seen)
    resumed = next(corpus.batches(size, 0, 31, "cpu"))
    assert all(map(flow.equal, resumed, batches[31]))


def test_the_start_that_a_pass_shares_is_run_once():
    rows = [[7, 8, 1, 2], [7, 8, 3, 4, 5]]
    corpus = PackedCorpus([Example(np.array(x, np.int32), np.array([len(x) - 2])) for x in rows], 1)
    inputs, positions, owners, picks, targets, _ = next(corpus.batches(2, 0, 0, "cpu"))
    assert inputs[0, :5].tolist() == [7, 8, 3, 4, 1] and positions[0, :5].tolist() == [
        0,
        1,
        2,
        3,
        2,
    ]
    assert owners[0, :6].tolist() == [0, 0, 1, 1, 2, -1]
    assert (picks[0, :2].tolist(), targets[0, :3].tolist()) == ([3, 4], [5, 2, -100])


def test_chat_reads_one_turn_a_line_and_keeps_the_conversation(monkeypatch, capsys):
    chat_model().save_pretrained("base")
    chat = Chat(from_pretrained("base"), "a", temperature=2, seed=1)
    expected = "".join(chat.reply(text, 5) + "\n" for text in ("猫", "the dog"))
    flags = [
        "chat",
        "base",
        "--system",
        "a",
        "--temperature",
        "2",
        "--seed",
        "1",
        "--device",
        "cpu",
    ]

    def run(data):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))
        return main([*flags, "--max-new-tokens", "5"])

    assert run("\ufeff猫\r\n\r\nthe dog".encode()) == 0 and capsys.readouterr().out == expected
    assert "line 2 of the input" in refusal(capsys, run("\ncafé".encode("latin-1")))
    Path("base/tokenizer_config.json").write_text("{}")
    assert "base: the model has no chat template" in refusal(capsys, run(b"a"))
