"""Tokenizers' files and streamed text. tests/parity holds the files to transformers."""

import json
import random

import pytest
from tiny_models import sample_text

from miniflow.models.tokenizer import CharTokenizer, Tokenizer, read_tokenizer, train_bpe

tokenizers = pytest.importorskip("tokenizers")


def byte_fallback_tokenizer():
    """As Llama 2's: a space marks the start, and what is not in the vocabulary goes as bytes."""
    vocab = {text: i for i, text in enumerate([*(f"<0x{x:02X}>" for x in range(256)), "▁", "a"])}
    engine = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    engine.pre_tokenizer, d = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders
    engine.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1)])
    return Tokenizer({"tokenizer.json": engine.to_str()})


@pytest.mark.parametrize("make", [byte_fallback_tokenizer, lambda: train_bpe([sample_text()], 256)])
def test_a_stream_spells_what_was_added_wherever_the_prompt_ends(make):
    tokenizer, draw = make(), random.Random(0)
    texts = ["鲸鱼在海", *("é" + "".join(draw.choices("a é鲸🙂\ufffd", k=12)) for _ in range(40))]
    for text in texts:
        for cut in range(1, len(text)):
            before = tokenizer.encode(text[:cut])
            pieces = tokenizer.continue_text(before, tokenizer.encode(text)[len(before) :])
            assert "".join(pieces) == text[cut:]


def test_a_stray_byte_breaks_only_itself():
    tokenizer = byte_fallback_tokenizer()
    assert "".join(tokenizer.continue_text(tokenizer.encode("鲸鱼"), [0xFF, 257])) == "\ufffda"


@pytest.mark.parametrize("added", [[], ["<end>"]])
def test_our_characters_saved_again_still_refuse_unknown_ones(added, tmp_path):
    engine = tokenizers.Tokenizer.from_str(CharTokenizer("b c").files["tokenizer.json"])
    engine.add_special_tokens(added)
    engine.save(str(tmp_path / "tokenizer.json"))
    tokenizer = read_tokenizer(tmp_path)
    assert (
        tokenizer.encode_pieces(["cb", " c"], False).tolist()
        == tokenizer.encode("cb c")
        == [2, 0, 1, 2]
    )
    for encode in (tokenizer.encode, lambda text: tokenizer.encode_pieces([text], False)):
        with pytest.raises(ValueError, match=r"has no 'Z' \(U\+005A\)$"):
            encode("bZc" + "".join(added))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_vocabulary_its_merges_and_its_settings(encoding, tmp_path):
    settings = {"add_prefix_space": True, "added_tokens_decoder": {"5": {"content": "<a>"}}}
    files = {
        "vocab.json": json.dumps({"Ġ": 0, "a": 1, "#": 2, "Ġa": 3, "##": 4}, ensure_ascii=False),
        "merges.txt": "#version: 0.2\r\nĠ a\r\n# #\r\n\r\n",
        "tokenizer_config.json": json.dumps(settings | {"eos_token": {"content": "<e>"}}),
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode(encoding))
    tokenizer = read_tokenizer(tmp_path)
    assert tokenizer.encode("a##<a><e>") == [3, 4, 5, 6] and tokenizer.named_token("eos_token") == 6
    (tmp_path / "merges.txt").write_text("# #\na a\n")
    with pytest.raises(ValueError, match=r"merges\.txt, line 2"):
        read_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match="not a valid tokenizer"):
        read_tokenizer(tmp_path)
