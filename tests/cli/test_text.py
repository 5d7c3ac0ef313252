"""Training text as users save it, and its way to batches."""

import bz2
import gzip
import itertools
import lzma
import os

import numpy as np
import pytest
from tiny_models import sample_text

from miniflow.cli import text as reader
from miniflow.cli.corpus import IGNORED, Corpus, Text, make_tokenizer, token_type, write_tokens
from miniflow.models.tokenizer import Tokenizer

TEXT = sample_text(lines=12) + "no final newline"


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    """So that blocks end inside characters and line ends."""
    monkeypatch.setattr(reader, "BLOCK", 7)
    monkeypatch.setattr(reader, "PIECE", 32)


def pieces_of(tmp_path, data, encoding=None):
    (path := tmp_path / "input.txt").write_bytes(data)
    return list(reader.read_pieces([path], encoding))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_marked_encodings_and_line_ends_give_the_same_pieces(tmp_path, encoding, line_end):
    plain = pieces_of(tmp_path, TEXT.encode())
    assert "".join(plain) == TEXT and len(plain) > 5
    saved = TEXT.replace("\n", line_end, 9)
    assert pieces_of(tmp_path, ("\ufeff" + saved).encode(encoding)) == plain
    assert pieces_of(tmp_path, saved.encode(encoding), encoding) == plain


@pytest.mark.parametrize(
    ("text", "encoding", "offset"),
    [
        ("twenty letters, then“é”", "cp1252", 20),
        ("sixteéé", "latin-1", 5),
        ("sixteeé and on", "latin-1", 6),
        ("ends with café", "latin-1", 13),
        ("plain", "utf-16-le", 1),
        ("plain", "utf-16-be", 0),
        ("aé\0", "utf-8", 3),
    ],
)
def test_an_ambiguous_file_needs_its_encoding(tmp_path, text, encoding, offset):
    with pytest.raises(ValueError, match=rf"input.txt: .* byte offset {offset};.*--encoding"):
        pieces_of(tmp_path, text.encode(encoding))
    assert "".join(pieces_of(tmp_path, text.encode(encoding), encoding)) == text


@pytest.mark.parametrize("encoding", ["klingon", "hex", "utf-16"])
def test_an_encoding_that_settles_nothing_is_refused(tmp_path, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        pieces_of(tmp_path, "plain".encode("utf-16-le"), encoding)


def test_one_enormous_word_is_cut_into_pieces(tmp_path):
    assert pieces_of(tmp_path, "猫".encode() * 100) == ["猫" * 32] * 3 + ["猫" * 4]


def test_a_folder_is_its_visible_files_in_order(tmp_path):
    files = {"b.txt": "two\n", "a.txt": "one", "c/d.md": "three", ".git/x": "\0", "run/log": "\0"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    found = reader.find_files([str(tmp_path)], skip=tmp_path / "run")
    assert "".join(reader.read_pieces(found, None)) == "one\ntwo\nthree"


def corpus_of(tmp_path, text, tokenizer="char", context=8):
    (tmp_path / "input.txt").write_bytes(text.encode())
    source = Text([str(tmp_path / "input.txt")], None, tmp_path / "run")
    if isinstance(tokenizer, str):
        tokenizer = make_tokenizer(tokenizer, 300, source)
    write_tokens(source, tokenizer, tmp_path / "tokens")
    corpus = Corpus(tmp_path / "tokens", token_type(tokenizer), context, source.name)
    return corpus, tokenizer, [*corpus.training.tolist(), *corpus.validation.tolist()]


@pytest.mark.parametrize(("characters", "dtype"), [(256, "uint8"), (257, "uint16")])
def test_the_token_type_fits_the_vocabulary(tmp_path, characters, dtype):
    text = "".join(chr(0x4E00 + i) for i in range(characters))
    corpus, tokenizer, tokens = corpus_of(tmp_path, text)
    assert corpus.training.dtype == dtype and tokenizer.decode(tokens) == text


def test_tokenising_in_pieces_equals_tokenising_whole(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    text = sample_text().replace("dog ", "dog  ").replace("ran.\n", "ran.\n\n ")
    tokenizer, tokens = corpus_of(tmp_path, text, "bpe")[1:]  # the corpus would keep its file open
    assert tokens == tokenizer.encode(text) and tokenizer.decode(tokens) == text
    engine = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"])
    engine.normalizer = tokenizers.normalizers.Prepend("the ")  # as Llama 2 marks a text's start
    marking = Tokenizer({"tokenizer.json": engine.to_str()})
    assert corpus_of(tmp_path, text, marking)[2] == marking.encode(text)


@pytest.mark.parametrize("length", [0, 80])
def test_too_short_a_text(tmp_path, length):
    with pytest.raises(ValueError, match=f"input.txt: found {length} tokens.* needs 81"):
        corpus_of(tmp_path, "a" * length)
    corpus_of(tmp_path, "a" * 81)


def test_batches_stay_in_their_split_and_validation_sees_each_token_once(tmp_path, device):
    corpus, _, _ = corpus_of(tmp_path, "".join(chr(0x4E00 + i) for i in range(500)))
    whole = [x.tolist() for x, _ in itertools.islice(corpus.batches(3, 0, 0, device), 40)]
    for step, (x, y) in zip(range(19, 40), corpus.batches(3, 0, 19, device)):
        assert x.tolist() == whole[step] and y.tolist() == (x + 1).tolist() and y.max() < 450
    batches = corpus.validation_batches(3, None, device)
    inputs, targets = (np.array([batch[i].tolist() for batch in batches]) for i in (0, 1))
    counted = targets != IGNORED
    assert sorted(targets[counted]) == list(range(451, 500))
    assert (inputs + 1 == targets)[counted].all()
    assert [count for _, _, count in batches] == counted.sum((1, 2)).tolist()


@pytest.mark.skipif(os.name == "nt", reason="on Windows, making links is a privilege")
def test_links_lead_into_folders_and_a_circle_ends(tmp_path):
    for name in ("texts/a.txt", "texts/c.txt", "elsewhere/b.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name[-5])
    (tmp_path / "texts/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "texts")
    folders = [str(tmp_path / "texts")]
    assert "".join(Text(folders, None, tmp_path / "run").pieces("")) == "a\nb\nc"
    assert "".join(Text(folders, None, tmp_path / "run", follows_links=False).pieces("")) == "a\nc"
    (tmp_path / "texts/d").symlink_to(tmp_path / "gone")
    with pytest.raises(ValueError, match="texts/d: a broken link"):
        Text(folders, None, tmp_path / "run")


def test_gzip_is_read_by_its_suffix_and_named_without_it(tmp_path):
    packed = gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16"))
    (path := tmp_path / "input.txt.GZ").write_bytes(packed)
    assert "".join(reader.read_pieces([path], None)) == TEXT
    for damaged in (packed[:-9], packed[:30] + packed[31:], TEXT.encode()):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not a whole gzip file"):
            list(reader.read_pieces([path], None))
    for name, module in (("gzip", gzip), ("bzip2", bz2), ("xz", lzma)):
        with pytest.raises(ValueError, match=f"input.txt: compressed with {name}"):
            pieces_of(tmp_path, module.compress(b"text"), "latin-1")


def test_a_field_of_json_lines(tmp_path, capsys, monkeypatch):
    path = tmp_path / "input.jsonl"
    path.write_text('{"text": "caf\\u00e9\\r\\nb", "n": 1}\n\n{"text": "c"}\n')

    def text_of(field):
        return "".join(Text([str(path)], None, tmp_path / "run", field).pieces(""))

    assert text_of("text") == "café\nb\nc" and not capsys.readouterr().err
    assert text_of(None) == path.read_text() and "--text-field" in capsys.readouterr().err
    for field, message in (("n", "line 1: 'n' must be a string"), ("body", 'only ."text", "n"')):
        with pytest.raises(ValueError, match=message):
            text_of(field)
    monkeypatch.setattr(reader, "_LONGEST_LINE", 20)
    with pytest.raises(ValueError, match="line 1: over 20 characters"):
        text_of("text")
