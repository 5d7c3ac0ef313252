"""Reads a folder's tokenizer files as transformers does, and merges them into tokenizer.json."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

from miniflow.models.files import CONFIG, FileError, Settings, read_json, read_text

MAIN_FILE, SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"
TEMPLATE_FILE, _SPECIALS, _ADDED = (
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
)
# Patterns for the side files, which are loaded and saved together with tokenizer.json.
SIDE_FILES = (SETTINGS_FILE, _SPECIALS, _ADDED, TEMPLATE_FILE, "additional_chat_templates/*.jinja")
_VOCAB, _MERGES = "vocab.json", "merges.txt"
TOKENIZER_FILES = (MAIN_FILE, _VOCAB, _MERGES, *SIDE_FILES)

Spec = dict[str, Any]  # the contents of a tokenizer.json

_GPT2, _QWEN2, _LLAMA = "GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer"
_CLASS_OF_MODEL = {"gpt2": _GPT2, "qwen2": _QWEN2, "qwen3": _QWEN2}
_END_OF_TEXT = "<|endoftext|>"
_DEFAULT_TOKENS = {
    _GPT2: dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END_OF_TEXT),
    _QWEN2: dict.fromkeys(("unk_token", "eos_token", "pad_token"), _END_OF_TEXT),
    _LLAMA: {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
}
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def read_tokenizer_files(folder: Path) -> dict[str, str] | None:
    """The text of each file, by name. None if the folder has no tokenizer."""
    has_spec = (folder / MAIN_FILE).exists()
    if not has_spec and not all((folder / name).exists() for name in (_VOCAB, _MERGES)):
        return None
    paths = [path for pattern in SIDE_FILES for path in sorted(folder.glob(pattern))]
    files = {path.relative_to(folder).as_posix(): read_text(path) for path in paths}
    settings = _read_settings(folder)
    kind = str(settings.get("tokenizer_class", "")).removesuffix("Fast")
    if not has_spec and kind not in (_GPT2, _QWEN2):  # the model still works on token ids
        warnings.warn(f"{folder}: a {kind} is read only from a {MAIN_FILE}", stacklevel=4)
        return None
    try:
        spec = read_json(folder / MAIN_FILE) if has_spec else _byte_level_spec(folder, kind)
        vocab = _vocabulary(spec)
        defaults = _DEFAULT_TOKENS.get(kind, {}).items()
        settings.values = {k: text for k, text in defaults if text in vocab} | settings.values
        _set_prefix_space(spec, kind, settings)
        _add_tokens(spec, vocab, _listed_tokens(folder, settings))
        if not has_spec:
            _wrap_in_special_tokens(spec, vocab, settings)
    except (AttributeError, LookupError, TypeError) as error:
        names = f"{MAIN_FILE} and {SETTINGS_FILE}"
        raise FileError(f"{folder}: {names} are not a valid tokenizer ({error!r})") from None
    return files | {
        MAIN_FILE: json.dumps(spec),
        SETTINGS_FILE: json.dumps(settings.values, indent=2),
    }


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The text of each named special token, such as `eos_token`."""
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    texts = {key: x.get("content") if isinstance(x, dict) else x for key, x in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _read_settings(folder: Path) -> Settings:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    values, model = optional(SETTINGS_FILE), optional(CONFIG)
    if "added_tokens_decoder" not in values:  # that key has replaced the older file
        values |= optional(_SPECIALS)
    # Store the class explicitly, since the tokenizer may be saved with a model of another type.
    kind = values.get("tokenizer_class") or model.get("tokenizer_class")
    if kind := kind or _CLASS_OF_MODEL.get(str(model.get("model_type"))):
        values["tokenizer_class"] = str(kind)
    elif not (folder / MAIN_FILE).exists():
        values["tokenizer_class"] = _GPT2
    return Settings(values, folder / SETTINGS_FILE)


def _byte_level_spec(folder: Path, kind: str) -> Spec:
    vocab, merges = read_json(folder / _VOCAB), []
    for number, line in enumerate(read_text(folder / _MERGES).split("\n"), 1):
        if line.strip() and not line.startswith("#version"):
            if len(pair := line.strip(" ").split(" ")) != 2 or "".join(pair) not in vocab:
                problem = f"expected the two halves of a token of {_VOCAB}, got {line[:80]!r}"
                raise FileError(f"{folder / _MERGES}, line {number}: {problem}")
            merges.append(pair)
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "NFC"} if kind == _QWEN2 else None,
        "pre_tokenizer": _byte_level_splitter(kind, False),
        "decoder": _BYTES,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def _byte_level_splitter(kind: str, adds_space: bool) -> Spec:
    to_bytes = _BYTES | {"add_prefix_space": adds_space, "use_regex": kind == _GPT2}
    if kind == _GPT2:
        return to_bytes
    words = {"type": "Split", "pattern": {"Regex": _QWEN2_WORDS}, "behavior": "Isolated"}
    return {"type": "Sequence", "pretokenizers": [words | {"invert": False}, to_bytes]}


def _set_prefix_space(spec: Spec, kind: str, settings: Settings) -> None:
    """Apply `add_prefix_space`, which overrides tokenizer.json for GPT-2, Qwen2 and Llama."""
    splitter = spec.get("pre_tokenizer") or {}
    last = (splitter.get("pretokenizers") or [splitter])[-1]
    if kind in (_GPT2, _QWEN2) and last.get("type") == "ByteLevel":
        if (wanted := settings.flag("add_prefix_space", False)) != last["add_prefix_space"]:
            spec["pre_tokenizer"] = _byte_level_splitter(kind, wanted)
    elif kind == _LLAMA and spec["model"].get("byte_fallback"):
        wanted = settings.flag("add_prefix_space", True)
        scheme = "never" if not wanted else "always" if settings.flag("legacy", False) else "first"
        marker = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        decoders = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *[strip] * wanted]
        spec |= {"normalizer": None, "pre_tokenizer": marker}
        spec["decoder"] = {"type": "Sequence", "decoders": decoders}


def _vocabulary(spec: Spec) -> dict[str, int]:
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):  # a unigram model's pieces and scores
        vocab = {piece: i for i, (piece, _) in enumerate(vocab)}
    return vocab | {token["content"]: token["id"] for token in spec.get("added_tokens", ())}


def _listed_tokens(folder: Path, settings: Settings) -> list[Spec]:
    """The added tokens of the side files, in the order in which new ones get their ids."""
    values = settings.values
    extra = values.get("extra_special_tokens") or values.get("additional_special_tokens")
    special = [*named_tokens(values).values()]
    if isinstance(extra, list):
        special += [token["content"] if isinstance(token, dict) else token for token in extra]
    by_id = settings.section("added_tokens_decoder").values
    if not all(key.isdecimal() for key in by_id):
        raise settings.error("added_tokens_decoder", "must have token ids as its keys")
    numbered = {int(key): token for key, token in by_id.items()}
    if "added_tokens_decoder" not in values and (folder / _ADDED).exists():
        older = read_json(folder / _ADDED).items()
        numbered = {i: {"content": text, "special": text in special} for text, i in older}
    listed = [numbered[i] | {"overrides": bool(by_id)} for i in sorted(numbered)]
    return listed + [{"content": text, "special": True} for text in special]


def _add_tokens(spec: Spec, vocab: dict[str, int], listed: list[Spec]) -> None:
    added = {token["content"]: token for token in spec.get("added_tokens", ())}
    size = max(vocab.values(), default=-1) + 1
    for token in listed:
        text = token["content"]
        if text and (text not in added or token.get("overrides")):
            size = max(size, vocab.setdefault(text, size) + 1)
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
            flags["normalized"] = not token.get("special")
            flags = {name: bool(token.get(name, default)) for name, default in flags.items()}
            added[text] = {"id": vocab[text], "content": text, **flags}
    spec["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])


def _wrap_in_special_tokens(spec: Spec, vocab: dict[str, int], settings: Settings) -> None:
    """Apply `add_bos_token` and `add_eos_token`, which count only without a tokenizer.json."""
    named = named_tokens(settings.values)
    before, after = (
        [named[key]] if key in named and settings.flag(f"add_{key}", False) else []
        for key in ("bos_token", "eos_token")
    )
    single = [{"SpecialToken": {"id": text, "type_id": 0}} for text in before + after]
    single.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {x: {"id": x, "ids": [vocab[x]], "tokens": [x]} for x in before + after},
    }
