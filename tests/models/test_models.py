"""The models and generation. tests/parity holds them to transformers."""

import copy
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import trace_count
from tiny_models import FAMILIES, logits_of, sample_text, tiny_model

import miniflow as flow
from miniflow.models import RopeScaling, decode_step
from miniflow.models.sampling import Sampler
from miniflow.models.tokenizer import CharTokenizer, train_bpe

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [3], [1, 2, 3]]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cache_and_the_batch_change_no_token(family, device):
    """Forty tokens also overflow a decoder's context."""
    model = tiny_model(family, device)
    together = model.generate(PROMPTS, 40, temperature=0)
    assert [len(row) for row in together] == [40] * 3
    assert model.generate(PROMPTS, 40, temperature=0, use_cache=False) == together
    assert [model.generate([prompt], 40, temperature=0)[0] for prompt in PROMPTS] == together
    drawn = model.generate(PROMPTS[:1], 20, temperature=2, seed=1)
    assert len(set(drawn[0])) > 3
    assert model.generate(PROMPTS[:1], 20, temperature=2, seed=1, use_cache=False) == drawn
    assert model.generate(PROMPTS[:1], 20, temperature=2, seed=2) != drawn


def test_launching_steps_ahead_changes_no_token(device, monkeypatch):
    model = tiny_model("gpt2", device)
    expected = model.generate(PROMPTS, 45, seed=0)
    monkeypatch.setitem(decode_step.STEPS_AHEAD, device, 7)
    assert model.generate(PROMPTS, 45, seed=0) == expected


def test_threads_generate_with_a_model_in_training_mode():
    model = tiny_model("gpt2", "cpu").train()
    for module in model.modules():
        if isinstance(module, flow.nn.Dropout):
            module.p = 0.5
    expected = model.generate(PROMPTS, 12, temperature=0)
    with ThreadPoolExecutor(3) as pool:
        options = [{"temperature": 0, "use_cache": i % 2 == 0} for i in range(6)]
        found = list(pool.map(lambda each: model.generate(PROMPTS, 12, **each), options))
    assert found == [expected] * 6 and all(module.training for module in model.modules())


@pytest.mark.filterwarnings("ignore:.*appends to traced")
def test_one_graph_serves_every_token_and_the_next_call(device):
    model, traced = tiny_model("llama", device), []
    model.norm.register_forward_hook(lambda module, inputs, y: traced.append(y.shape[1]))
    model.generate([[1, 2, 3]], 20)
    model.generate([[1, 2]], 10)
    assert traced == [3, 1, 2 if device == "cpu" else 16]  # a GPU's second prompt gets a graph


def test_generation_follows_changes_to_the_model(device):
    model, other = tiny_model("gpt2", device), tiny_model("gpt2", device)
    model.generate(PROMPTS, 5)
    twin = copy.deepcopy(model)
    before = twin.generate(PROMPTS, 12, seed=0)
    model.load_state_dict(other.state_dict())
    assert model.generate(PROMPTS, 12, seed=0) == other.generate(PROMPTS, 12, seed=0) != before
    model.blocks[0] = twin.blocks[1]
    assert model.generate(PROMPTS, 12, seed=0) == model.generate(
        PROMPTS, 12, seed=0, use_cache=False
    )
    assert twin.generate(PROMPTS, 12, seed=0) == before


def test_streams_are_independent_and_leave_the_modes_alone():
    model = tiny_model("rope", dropout=0.5).train()
    expected = [model.generate([prompt], 8, seed=3)[0] for prompt in PROMPTS[:2]]
    streams = [model.stream([prompt], 8, seed=3) for prompt in PROMPTS[:2]]
    for step, rows in enumerate(zip(*streams)):
        assert [row[0] for row in rows] == [tokens[step] for tokens in expected]
        assert model.training and flow.is_grad_enabled()


def test_each_prompt_stops_at_its_own_end_token():
    model = tiny_model("llama")
    free = model.generate(PROMPTS, 15, temperature=2, seed=0)
    end = free[0][3]
    expected = [row[: row.index(end) + 1] if end in row else row for row in free]
    assert model.generate(PROMPTS, 15, temperature=2, seed=0, end_tokens=[end]) == expected


@pytest.mark.parametrize("family", ["rope", "gpt2", "llama"])
def test_padding_and_later_tokens_are_not_seen(family, device):
    model = tiny_model(family, device)
    ids = flow.tensor([[9, 9, 1, 2, 3, 4], [7, 8, 1, 2, 3, 5]], device=device)
    mask = flow.tensor([[0, 0, 1, 1, 1, 1]] * 2, device=device)
    first, second = model(ids, mask).detach().cpu().numpy()
    np.testing.assert_allclose(first[2:5], second[2:5], atol=1e-5)
    assert not np.allclose(first[5], second[5], atol=1e-2)
    assert not np.allclose(*logits_of(model, ids.tolist())[:, 2], atol=1e-2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, np.array([0.1, 0.5, 0.15, 0.25]) ** 2 / 0.345),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_k": 99}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_p": 0.8}, [0, 5 / 9, 1 / 6, 5 / 18]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 0}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_p": 1e-60}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_sampling_frequencies(options, expected, device):
    sample = Sampler(**{"temperature": 1, "top_k": None, "top_p": None, "seed": 0} | options)
    logits = flow.tensor([0.1, 0.5, 0.15, 0.25], device=device).log().repeat(10000, 1)
    shares = np.bincount(sample(logits).cpu().numpy()[:, 0], minlength=4) / 10000
    np.testing.assert_allclose(shares, expected, atol=0.02)
    assert ((shares == 0) == (np.array(expected) == 0)).all()


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[]], {}, "at least one token"),
        ([1, 2], {}, "a list of prompts"),
        ("text", {}, "a list of prompts"),
        (["text"], {}, "without a tokenizer"),
        ([[23]], {}, "below 23, got 23"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_k": -1}, "top_k"),
        ([[1]], {"top_p": 1.5}, "top_p"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_bad_requests_are_refused(prompts, options, message):
    with pytest.raises(ValueError, match=message):
        tiny_model("gpt2").generate(prompts, **options)


def test_characters_round_trip_and_unknown_ones_are_named():
    tokenizer = CharTokenizer(sorted(set(sample_text())))
    assert tokenizer.decode(tokenizer.encode("猫 🙂\n")) == "猫 🙂\n"
    with pytest.raises(ValueError, match=r"'Z' \(U\+005A\), '犬' \(U\+72AC\)"):
        tokenizer.encode("a犬Z")


def test_streamed_text_never_splits_a_character():
    pytest.importorskip("tokenizers")
    tokenizer, text = train_bpe([sample_text()], 260), "a 犬 and 🐕 ran"
    ids = tokenizer.encode(text)
    pieces = list(tokenizer.continue_text(ids[:1], iter(ids[1:])))
    assert len(ids) > len(text) and len(pieces) > 5
    assert "".join(itertools.chain("a", pieces)) == text


def test_windows_and_scaled_positions_agree_with_the_cache(device):
    scaling = RopeScaling(kind="llama3", factor=4, original_context=16, fast_turns=2)
    options = {"window": 4, "windowed_layers": (0,), "window_rope_base": 30.0}
    model = tiny_model("modern", device, rope_scaling=scaling, post_norms=True, **options)
    drawn = model.generate(PROMPTS, 20, temperature=2, seed=0)
    assert model.generate(PROMPTS, 20, temperature=2, seed=0, use_cache=False) == drawn


@pytest.mark.parametrize("family", ["gpt2", "modern"])
def test_packed_sequences_give_the_logits_of_each_alone(family, device):
    model, parts = tiny_model(family, device), [[5, 6, 7], [1, 2, 3, 4]]
    ids, positions, part = flow.tensor(
        [[[5, 6, 7, 1, 2, 3, 4]], [[0, 1, 2, 0, 1, 2, 3]], [[0, 0, 0, 1, 1, 1, 1]]], device=device
    )
    packed = model(ids, (part.t() == part)[None, None], positions).detach().cpu().numpy()
    alone = np.concatenate([logits_of(model, [row]) for row in parts], axis=1)
    np.testing.assert_allclose(packed, alone, rtol=1e-4, atol=1e-5)
    for bad in (positions[:, 1:], positions.float(), positions[0]):
        with pytest.raises(ValueError, match="position_ids"):
            model(ids, position_ids=bad)


def test_the_padding_row_gets_no_gradient():
    model = tiny_model("llama", tied=False, pad_token=2)
    model(flow.tensor([[1, 2, 3]])).square().sum().backward()
    assert (model.tokens.weight.grad[:4] != 0).any(1).tolist() == [False, True, False, True]


def test_an_empty_prompt_begins_with_the_start_token():
    model = tiny_model("gpt2", start_token=2)
    model.tokenizer = CharTokenizer(
        "abc"
    )  # smaller than the model, whose other tokens spell nothing
    options = {"temperature": 5, "seed": 0, "use_cache": False}
    (ids,) = model.generate([[2]], 20, **options)
    assert max(ids) > 2 and model.generate([[]], 20, **options) == [ids]
    assert model.generate([""], 20, **options) == ["".join("abc"[i] for i in ids if i < 3)]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 3, "use_cache": False}])
def test_non_finite_logits_are_an_error(value, options, device, monkeypatch):
    """They begin at the third token, which is read only after later steps have been launched."""
    monkeypatch.setitem(decode_step.STEPS_AHEAD, device, 4)
    model, seen = tiny_model("gpt2", device, layers=1), flow.zeros((), device=device)
    spoiled = flow.arange(23, device=device) == 11
    model.head.register_forward_hook(
        lambda _, x, y: y.masked_fill(spoiled & (seen.add_(1) > 2), value)
    )
    tokens = model.stream([[1]], 8, **options)
    assert all(next(tokens)[0] >= 0 for _ in range(2))
    with pytest.raises(FloatingPointError, match="non-finite"):
        next(tokens)


def test_t5s_residual_stream_may_outgrow_float16(device):
    model = tiny_model("t5", device)
    for block in (*model.encoder.blocks, *model.decoder.blocks):
        block.mlp.down.weight.detach().mul_(3e4)
    expected = logits_of(model)
    assert np.linalg.norm(logits_of(model.half()) - expected) < 0.02 * np.linalg.norm(expected)


def test_other_settings_of_a_sampler_need_no_new_trace(device):
    model = tiny_model("llama", device)
    for seed, (temperature, top_p) in enumerate([(2, 0.9), (0.5, 0.99), (3, 0.3), (0, None)] * 2):
        options = {"temperature": temperature, "top_p": top_p, "seed": seed}
        drawn = model.generate(PROMPTS, 12, **options)
        assert drawn == model.generate(PROMPTS, 12, use_cache=False, **options)
    assert trace_count(model._spare[0][1]._decode) == 2  # one draws, and one is greedy
