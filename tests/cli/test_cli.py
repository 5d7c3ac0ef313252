"""`miniflow train` and `miniflow generate`, from the command line on."""

import contextlib
import functools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from chat_models import chat_model
from paths import FIXTURES, SUPPORT
from tiny_models import logits_of, sample_text, tiny_model

import miniflow as flow
from miniflow.cli import main
from miniflow.cli.recipe import Recipe

TINY = "--layers 1 --heads 2 --width 16 --context 8 --batch-size 4 --eval-every 5"

pytestmark = pytest.mark.usefixtures("in_a_folder_with_a_text")


def train(flags="", device="cpu", sizes=TINY):
    return main(
        f"train --text a.txt --out run --steps 12 --device {device} {sizes} {flags}".split()
    )


def metrics(folder="run"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def outcome(folder="run"):
    """All that must not depend on how often the run was stopped."""
    losses = [(line["step"], line["train_loss"], line["val_loss"]) for line in metrics(folder)]
    return losses, Path(folder, "model.safetensors").read_bytes(), sorted(os.listdir(folder))


def saved_step():
    return flow.load("run/checkpoint.safetensors", "cpu")["step"]


def refusal(capsys, status):
    *_, message = capsys.readouterr().err.splitlines()
    assert status == 1 and message.startswith("miniflow: error: ")
    return message


@contextlib.contextmanager
def before_step(step, action):
    """Calls `action` just before the update that follows `step` others."""
    rate = Recipe.learning_rate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recipe, "learning_rate", lambda r, i: (i == step and action()) or rate(r, i))
        yield


@pytest.mark.parametrize("arch", ["rope", "gpt2", "llama", "modern --optimizer muon"])
def test_both_modes_learn_alike(arch, device):
    flags = f"--arch {arch} --dropout 0.1 --accumulate 2 --lr 0.02 --precision float32"
    assert train(flags, device) == train(f"{flags} --mode eager --out eager", device) == 0
    assert [line["step"] for line in metrics()] == [5, 10, 12]
    assert metrics()[-1]["val_loss"] < metrics()[0]["val_loss"] - 0.1
    for lazy, eager in zip(metrics(), metrics("eager")):
        assert list(lazy) == ["step", "train_loss", "val_loss", "tokens_per_s"]
        for key in ("train_loss", "val_loss"):
            assert lazy[key] == pytest.approx(eager[key], abs=1e-3)


def test_the_last_line_covers_the_whole_validation_split():
    train("--batch-size 1")
    model = flow.models.from_pretrained("run")
    tokens = model.tokenizer.encode(sample_text())
    held_out = flow.tensor(tokens[len(tokens) * 9 // 10 :])
    logits = flow.cat([model(window[None])[0] for window in held_out[:-1].split(8)])
    loss = flow.nn.functional.cross_entropy(logits, held_out[1:]).item()
    assert len(held_out) > 20 * 8 and metrics()[-1]["val_loss"] == pytest.approx(loss, abs=1e-5)


def test_generate(capsys, device):
    train(device=device)

    def generate(*flags):
        capsys.readouterr()
        return main(["generate", "run", "--prompt", "猫 🙂", "--max-new-tokens", "30", *flags])

    texts = [(generate("--top-p", "0.9", "--seed", s), capsys.readouterr().out)[1] for s in "112"]
    assert texts[0] == texts[1] != texts[2]
    assert texts[0].startswith("猫 🙂") and len(texts[0]) == 3 + 30 + 1
    assert "'Ж' (U+0416)" in refusal(capsys, generate("--prompt", "a Ж"))
    assert generate("--prompt", "猫".encode().decode("ascii", "surrogateescape")) == 0


def test_the_default_run_needs_no_files_and_never_takes_an_earlier_ones_folder():
    for _ in range(2):
        assert main(f"train --steps 1 {TINY} --batch-size 512 --mode eager".split()) == 0
    assert sorted(os.listdir("runs")) == ["1", "2"]
    assert main(["train", "--resume", "--steps", "2"]) == 0
    assert [metrics(f"runs/{n}")[-1]["step"] for n in (1, 2)] == [1, 2]


def test_an_earlier_run_is_replaced_only_on_request(capsys):
    train()
    before = outcome()
    assert "--overwrite" in refusal(capsys, train("--seed 1"))
    assert "multiple of" in refusal(capsys, train("--overwrite --heads 3"))
    assert outcome() == before and saved_step() == 12
    assert train("--seed 1 --overwrite") == 0
    assert outcome() != before and len(metrics()) == 3


@pytest.mark.parametrize(
    ("number", "mode", "step"),
    [
        (signal.SIGINT, "lazy", 6),
        (signal.SIGTERM, "eager", 4),
        (signal.SIGTERM, "eager --optimizer muon", 4),
        (signal.SIGINT, "lazy --precision float16", 6),
    ],
)
def test_a_signal_saves_first_and_the_run_resumes_bit_for_bit(number, mode, step, device):
    flags = f"--dropout 0.2 --mode {mode}"
    train(f"{flags} --out unbroken", device)
    with before_step(step, lambda: signal.raise_signal(number)):
        assert train(flags, device) == 128 + number
    assert saved_step() == step + 1
    assert main(["generate", "run", "--prompt", "a", "--max-new-tokens", "2"]) == 0
    assert main(["train", "--out", "run", "--resume", "--device", device]) == 0
    assert outcome() == outcome("unbroken")


@pytest.mark.parametrize("mode", ["lazy", "eager", "lazy --optimizer muon"])
@pytest.mark.parametrize("step", [0, 5])
def test_float16_skips_the_steps_that_overflow_and_resumes(mode, step, device, monkeypatch):
    too_large = functools.partial(flow.amp.GradScaler, init_scale=2.0**40, backoff_factor=2.0**-9)
    monkeypatch.setattr(flow.amp, "GradScaler", too_large)
    flags = f"--precision float16 --mode {mode}"
    train(f"{flags} --out unbroken", device)
    with before_step(step, lambda: signal.raise_signal(signal.SIGTERM)):
        assert train(flags, device) == 128 + signal.SIGTERM
    assert main(["train", "--out", "run", "--resume", "--device", device]) == 0
    assert outcome() == outcome("unbroken")
    checkpoint = flow.load("run/checkpoint.safetensors")
    updates = checkpoint["optimizer"]["state"][0]["step"].item()
    assert (checkpoint["loss_scaler"]["scale"], updates) == (2**13, checkpoint["step"] - 3)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork; see test_processes.py")
def test_twenty_kills_change_nothing():
    command = f"train --text a.txt --steps 60 --device cpu {TINY} --dropout 0.2 --save-every 3"
    main([*command.split(), "--out", "unbroken"])
    killer = [sys.executable, SUPPORT / "kill_runs.py", "20"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [*killer, *command.split(), "--out", "run", "--resume"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    steps = json.loads(done.stdout.splitlines()[-1])
    assert len(steps) == 20 and len(set(steps)) > 5
    assert outcome() == outcome("unbroken")


def test_a_full_disk_leaves_the_last_checkpoint_whole(capsys):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    train("--out unbroken")

    def fill_the_disk():
        size = os.path.getsize("run/checkpoint.safetensors")
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, limits[1]))

    try:
        with before_step(7, fill_the_disk):
            status = train("--save-every 3")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "checkpoint.safetensors" in refusal(capsys, status) and saved_step() == 6
    assert train("--resume") == 0 and outcome() == outcome("unbroken")


@pytest.mark.parametrize("step", [6, 8])
def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(capsys, step, device):
    """After step 8 a save is due, and no loss has yet shown that the weights are ruined."""
    with before_step(step, lambda: 1e38):
        message = refusal(capsys, train("--save-every 3", device))
    assert "non-finite" in message and "keeps step 6" in message and saved_step() == 6
    assert [line["step"] for line in metrics()] == [5]


def test_resuming_another_run_is_refused_by_name(capsys):
    train()
    before = outcome()
    assert "--width 32 (it has 16)" in refusal(capsys, train("--resume --width 32"))
    assert "--arch gpt2 (it has rope)" in refusal(capsys, train("--resume --arch gpt2"))
    assert "--steps 3" in refusal(capsys, train("--resume --steps 3"))
    Path("a.txt").write_bytes(sample_text(seed=1).encode())
    assert "a.txt: not the --text" in refusal(capsys, train("--resume"))
    assert outcome() == before
    Path("a.txt").write_bytes(sample_text().replace("\n", "\r\n").encode("utf-16"))
    assert train("--resume --steps 15") == 0
    assert [line["step"] for line in metrics()] == [5, 10, 12, 15]


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("run-format-*")), ids=lambda p: p.name)
def test_checkpoints_of_every_format_resume(fixture):
    """Each was stopped at step 7 of 12, and notes how that run went on. Format 2's has LoRA."""
    shutil.copytree(fixture, "run")
    expected = metrics()
    assert train("--resume") == 0
    assert [line["step"] for line in metrics()] == [line["step"] for line in expected]
    assert metrics()[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], abs=1e-4)


def test_fine_tuning_starts_from_the_model_and_keeps_its_tokenizer(capsys, device):
    pytest.importorskip("tokenizers")
    train("--tokenizer bpe --vocab-size 270 --arch llama --kv-heads 1 --lr 0.02 --out base", device)
    assert train("--from base --lr 0.01 --dropout 0.1 --eval-every 6", device, sizes="") == 0
    start, _, end = metrics()
    assert start["step"] == 0 and end["val_loss"] < start["val_loss"]
    assert start["val_loss"] == pytest.approx(metrics("base")[-1]["val_loss"], abs=1e-3)
    assert train("--tokenizer base --out borrowed", device) == 0
    texts = [Path(run, "tokenizer.json").read_bytes() for run in ("base", "run", "borrowed")]
    assert json.loads(texts[0]) == json.loads(texts[1]) == json.loads(texts[2])
    assert "drop --layers" in refusal(capsys, train("--from base --out other"))
    tiny_model("t5").save_pretrained("t5")
    assert "only decoders" in refusal(capsys, train("--from t5 --out other", sizes=""))


def test_a_run_leaves_a_picture_of_its_losses(monkeypatch):
    monkeypatch.delitem(sys.modules, "matplotlib.figure")
    pytest.importorskip("matplotlib")
    train()
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text b.txt", "b.txt: no such file"),
        ("--encoding ascii", "a.txt: not valid ascii at byte offset"),
        ("--context 999", "needs 9991"),
        ("--width 6", "even head size"),
        ("--vocab-size 500", "goes with --tokenizer bpe"),
        ("--tokenizer bpe --vocab-size 100000000", "from 256 to 4194304"),
        ("--layers 2000000000", "GiB of memory"),
        ("--accumulate 2000000000", "GiB of memory"),
        ("--text-field text", "a.txt, line 1: not valid JSON"),
        ("--out a.txt", "must be a folder"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(capsys, flags, message):
    assert message in refusal(capsys, train(flags))
    assert os.listdir() == ["a.txt"]


def test_models_load_on_first_use():
    code = "import sys, miniflow; assert 'miniflow.models' not in sys.modules; miniflow.models.T5"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.parametrize("damage", [lambda x: x[:-100], lambda x: b"", lambda x: x[1:2] + x[1:]])
def test_damaged_tokens_are_made_again(damage):
    train("--out unbroken")
    with before_step(7, lambda: signal.raise_signal(signal.SIGTERM)):
        train()
    (tokens,) = Path("run").glob("tokens-*.bin")
    whole = tokens.read_bytes()
    tokens.write_bytes(damage(whole))
    assert tokens.read_bytes() != whole and train("--resume") == 0
    assert tokens.read_bytes() == whole and outcome() == outcome("unbroken")


def contents(folder):
    return {x.name: x.read_bytes() for x in Path(folder).iterdir() if x.suffix != ".bin"}


def test_a_model_stays_until_its_replacement_is_whole(capsys):
    train("--mode eager")
    before, logits = contents("run"), logits_of(flow.models.from_pretrained("run"))
    again = "--from run --overwrite --mode eager --eval-every 5"
    with before_step(2, lambda: 1e38):
        assert "no checkpoint was saved" in refusal(capsys, train(again, sizes=""))
    assert contents("run") == before
    with before_step(7, lambda: 1e38):
        assert "keeps step 6" in refusal(capsys, train(f"{again} --save-every 3", sizes=""))
    assert (logits_of(flow.models.from_pretrained("run")) == logits).all()

    with before_step(7, lambda: signal.raise_signal(signal.SIGTERM)):
        assert train("--resume", sizes="") == 143
    assert contents("run")["model.safetensors"] == before["model.safetensors"]
    assert (logits_of(flow.models.from_pretrained("run")) != logits).any()  # the run's latest
    assert train("--resume", sizes="") == 0 and contents("run").keys() == before.keys()
    assert [line["step"] for line in metrics()] == [0, 5, 10, 12]


def test_the_suggested_commands_can_be_pasted(capsys):
    command = ["train", "--text", "a.txt", "--steps", "3", "--mode", "eager", *TINY.split()]
    with before_step(1, lambda: signal.raise_signal(signal.SIGTERM)):
        main([*command, "--out=-my run's"])
    assert main(shlex.split(capsys.readouterr().err.split("`")[1])[1:]) == 0
    suggestion = shlex.split(capsys.readouterr().out.split("`")[1])
    assert suggestion[:3] == ["miniflow", "generate", "./-my run's"]


@pytest.mark.parametrize("section", [None, "recipe", "config", "weights", "optimizer"])
def test_a_damaged_checkpoint_is_named(section, capsys):
    shutil.copytree(FIXTURES / "run-format-1", "run")
    whole = flow.load(path := "run/checkpoint.safetensors")
    keys = {None: list(whole), "recipe": ["steps", "lr"], "config": ["width", "arch"]}
    for key in keys.get(section) or list(whole[section])[:2]:
        for damage in ("lost", "replaced"):
            part = {name: x for name, x in whole.get(section, whole).items() if name != key}
            part |= {key: [1]} if damage == "replaced" else {"other": 1}
            flow.save(whole | {section: part} if section else part, path)
            assert "checkpoint.safetensors" in refusal(capsys, train("--resume")), (key, damage)


def test_a_borrowed_tokenizer_brings_its_end_token():
    pytest.importorskip("tokenizers")
    chat_model(end_tokens=(7,)).save_pretrained("base")
    assert train("--tokenizer base --mode eager --steps 1") == 0
    model = flow.models.from_pretrained("run")
    start, end = model.tokenizer.encode("<s></s>")
    assert (model.config.start_token, model.config.end_tokens) == (start, (end, 7))
