"""Whisper's byte-level BPE, and the layout of its control tokens."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints.files import read_json
from ..errors import CheckpointError

PATTERN = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
TIMES = 1501  # timestamp tokens, 0.02 s apart

# Vocabulary files spell a visible byte as itself, and the other bytes as the characters from 256 up.
HIDDEN = [*range(33), *range(127, 161), 173]
SPELLING = {byte: 256 + i for i, byte in enumerate(HIDDEN)}
READING = {character: byte for byte, character in SPELLING.items()}

# What Whisper uses to note speakers and sounds, as in "[DAVID]" or "(laughs)".
SYMBOLS = [*'"#()*+/:;<=>@[\\]^_`{|}~「」『』', "-(", "-[", "('", '("', "[[", "]]", "{{", "}}"]
SYMBOLS += [mark * count for mark in "<>-()♪" for count in (2, 3)]
NOTES = "♩♪♫♬♭♮♯"


class Controls(NamedTuple):
    """Ids run: text, `eot`, `sot`, the languages, six more controls, then the times from `zero`."""

    eot: int
    sot: int
    translate: int
    transcribe: int
    lm: int
    previous: int
    no_speech: int
    no_timestamps: int
    timestamp_begin: int

    @classmethod
    def between(cls, eot: int, no_timestamps: int) -> "Controls":
        return cls(eot, eot + 1, *range(no_timestamps - 5, no_timestamps + 2))

    @property
    def languages(self) -> range:
        return range(self.sot + 1, self.translate)


# By vocabulary size: .en, multilingual, and v3 with Cantonese. The ids in config.json are often wrong.
ENGLISH_ONLY = 51864
PUBLISHED = {
    ENGLISH_ONLY: Controls.between(50256, 50362),
    51865: Controls.between(50257, 50363),
    51866: Controls.between(50257, 50364),
}


def find_controls(folder: Path | None, size: int) -> Controls:
    if size in PUBLISHED:
        return PUBLISHED[size]
    if folder and (folder / "tokenizer.json").exists():  # a fine-tune that changed its vocabulary
        added = read_json(folder / "tokenizer.json").get("added_tokens") or ()
        ids = {token["content"]: token["id"] for token in added}
        if {"<|endoftext|>", "<|notimestamps|>"} <= set(ids) and ids["<|notimestamps|>"] + TIMES < size:
            return Controls.between(ids["<|endoftext|>"], ids["<|notimestamps|>"])
    raise CheckpointError(
        f"{folder}: a vocabulary of {size} is not Whisper's, and no tokenizer.json places its control tokens"
    )


def vocabulary_file(folder: Path | None, size: int, cache: str | None) -> Path:
    """vocab.json comes first, since it is a third as long. All sizes of a kind share their text tokens."""
    for name in ("vocab.json", "tokenizer.json"):
        if folder and (folder / name).exists():
            return folder / name
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repo = "openai/whisper-tiny" + ".en" * (size == ENGLISH_ONLY)
    try:
        cached = try_to_load_from_cache(repo, "vocab.json", cache) or try_to_load_from_cache(
            repo, "vocab.json"
        )
        return Path(
            cached if isinstance(cached, str) else hf_hub_download(repo, "vocab.json", cache_dir=cache)
        )
    except Exception as error:  # the hub's HTTP client has exceptions of its own
        raise CheckpointError(
            f"{folder}: no tokenizer.json or vocab.json, and that of {repo} could not be downloaded"
        ) from error


def spell(text: bytes) -> str:
    return text.decode("latin-1").translate(SPELLING)


def unspell(token: str) -> bytes:
    return token.translate(READING).encode("latin-1")


class Tokenizer:
    """Decoding is a look-up. tiktoken is slow to start, so it waits for a prompt to encode."""

    def __init__(self, folder: Path | None, size: int, cache: str | None = None) -> None:
        self.controls = find_controls(folder, size)
        path, count = vocabulary_file(folder, size, cache), self.controls.eot
        content = read_json(path)
        try:
            ids = content if path.name == "vocab.json" else content["model"]["vocab"]
            self.ids: dict[str, int] = {token: i for token, i in ids.items() if i < count}
        except (KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{path}: not a BPE vocabulary") from error
        self.tokens = {i: token for token, i in self.ids.items()}
        if len(self.tokens) < count - 1:  # the last multilingual token is empty, and some files leave it out
            raise CheckpointError(f"{path}: it has {len(self.tokens)} text tokens, but the model has {count}")

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        """Control tokens and times add nothing."""
        return unspell("".join(self.tokens.get(i, "") for i in ids))

    def decode(self, ids: Iterable[int]) -> str:
        """A character that the model left unfinished is left out."""
        return self.to_bytes(ids).decode(errors="ignore")

    def encode(self, text: str) -> list[int]:
        """Text stays text: "<|endoftext|>" is spelled out, and is never the control token."""
        return self.bpe.encode_ordinary(text)

    @cached_property
    def bpe(self) -> Any:
        import tiktoken

        # A token's id is the rank of its merge, so merges.txt is not needed.
        ranks = {unspell(token): i for token, i in self.ids.items()}
        return tiktoken.Encoding("whisper", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})

    @property
    def space(self) -> int:
        return self.ids[spell(b" ")]

    @cached_property
    def symbols(self) -> list[int]:
        """The tokens that are suppressed by default. A note of several tokens is stopped at its first."""
        spellings = [" -", " '", *(space + symbol for symbol in SYMBOLS for space in ("", " "))]
        found = {spell(text.encode()) for text in spellings}
        for note in (spell((space + note).encode()) for note in NOTES for space in ("", " ")):
            found.add(next(note[:n] for n in range(len(note), 0, -1) if note[:n] in self.ids))
        return sorted(self.ids[token] for token in found if token in self.ids)
