"""Whisper's byte-level BPE, and the layout of its control tokens."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints.files import generation_config, optional_json, read_json
from ..checkpoints.hub import fetch
from ..errors import CheckpointError, InputError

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
    """Ids run: text, `eot`, `sot`, the languages, six more controls, the timestamps, then added tokens."""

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

    @property
    def timestamp_end(self) -> int:
        """One past the last timestamp. The tokens that a fine-tune added start here."""
        return self.timestamp_begin + TIMES

    def is_timestamp(self, token: int) -> bool:
        return self.timestamp_begin <= token < self.timestamp_end

    def is_text(self, token: int) -> bool:
        return token < self.eot or token >= self.timestamp_end


# By vocabulary size: .en, multilingual, and v3 with Cantonese. The ids in config.json are often wrong.
ENGLISH_ONLY = 51864
PUBLISHED = {
    ENGLISH_ONLY: Controls.between(50256, 50362),
    51865: Controls.between(50257, 50363),
    51866: Controls.between(50257, 50364),
}


class Vocabulary(NamedTuple):
    """What a checkpoint's tokenizer files hold. All are empty if it has none."""

    ids: dict[str, int]  # the BPE's tokens, as `spell` writes them
    added: dict[str, int]  # the control tokens, the times, and whatever a fine-tune added
    special: set[str]  # the added tokens that decode to nothing


def read_vocabulary(folder: Path | None) -> Vocabulary:
    """tokenizer.json wins, as in transformers, which leaves older files stale when it saves over them."""
    try:
        if content := optional_json(folder, "tokenizer.json"):
            ids, listed = content["model"]["vocab"], content.get("added_tokens") or ()
            added = {token["content"]: token["id"] for token in listed}
            special = {token["content"] for token in listed if token.get("special")}
        else:
            ids, added = optional_json(folder, "vocab.json"), optional_json(folder, "added_tokens.json")
            special = set()
        if {*map(type, ids.values()), *map(type, added.values())} - {int} or set(map(type, added)) - {str}:
            raise TypeError("tokens must be text, and ids whole numbers")
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{folder}: its tokenizer is not a BPE vocabulary ({error!r})") from error
    return Vocabulary(ids, added, special)


def find_controls(folder: Path | None, vocabulary: Vocabulary, size: int) -> Controls:
    """The size decides only if the tokenizer files do not: one added token gives tiny the size of v3."""
    eot = vocabulary.added.get("<|endoftext|>", vocabulary.ids.get("<|endoftext|>"))
    no_timestamps = vocabulary.added.get("<|notimestamps|>")
    controls = Controls.between(eot, no_timestamps) if eot and no_timestamps else PUBLISHED.get(size)
    if controls is None or controls.timestamp_end > size:
        raise CheckpointError(
            f"{folder}: a vocabulary of {size} is not Whisper's, and no tokenizer.json places its control "
            f"tokens and {TIMES} timestamps within it"
        )
    stated = generation_config(folder).get("no_timestamps_token_id")
    if stated not in (None, controls.no_timestamps):
        raise CheckpointError(
            f"{folder}: generation_config.json has no_timestamps_token_id {stated!r}, but the vocabulary "
            f"implies {controls.no_timestamps}; save the model's own tokenizer beside it"
        )
    for token, i in vocabulary.added.items():
        if controls.is_timestamp(i) and not token[2:-2].replace(".", "").isdigit():
            raise CheckpointError(f"{folder}: the added token {token!r} has the id of a timestamp, {i}")
    return controls


def stop_tokens(folder: Path | None, size: int, stated: int | list[int] | None) -> tuple[int, ...]:
    """config.json's `stated` ids are often wrong, so they serve only a vocabulary that is not Whisper's."""
    try:
        return (find_controls(folder, read_vocabulary(folder), size).eot,)
    except CheckpointError:
        return (stated,) if isinstance(stated, int) else tuple(stated or ())


def spell(text: bytes) -> str:
    return text.decode("latin-1").translate(SPELLING)


def unspell(token: str) -> bytes:
    return token.translate(READING).encode("latin-1")


class Tokenizer:
    """Decoding is a look-up. tiktoken is slow to start, so it waits for a prompt to encode."""

    def __init__(self, folder: Path | None, size: int, cache: str | None = None) -> None:
        vocabulary = read_vocabulary(folder)
        self.controls = controls = find_controls(folder, vocabulary, size)
        # All sizes of a kind share their text tokens, so a checkpoint that has none borrows tiny's.
        repo = "openai/whisper-tiny" + ".en" * (controls.eot == PUBLISHED[ENGLISH_ONLY].eot)
        ids = vocabulary.ids or read_json(fetch(repo, "vocab.json", cache))
        self.ids: dict[str, int] = {token: i for token, i in ids.items() if i < controls.eot}
        self.tokens = {i: token for token, i in self.ids.items()}
        if len(self.tokens) < controls.eot - 1:  # some files leave out the last token, which is empty
            raise CheckpointError(
                f"{folder}: its tokenizer has {len(self.tokens)} text tokens, not {controls.eot}"
            )
        extra = {token: i for token, i in vocabulary.added.items() if controls.timestamp_end <= i < size}
        self.added = {token: i for token, i in extra.items() if token and token not in vocabulary.special}
        self.tokens |= {i: spell(token.encode(errors="ignore")) for token, i in self.added.items()}
        # Rows that only pad the embedding matrix, and that the model must not emit.
        self.unused = sorted(set(range(controls.timestamp_end, size)) - set(extra.values()))

    @cached_property
    def bytes_of(self) -> Callable[[int], bytes]:
        return lru_cache(None)(lambda token: self.to_bytes([token]))

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        """Control tokens and times add nothing."""
        return unspell("".join(self.tokens.get(i, "") for i in ids))

    def decode(self, ids: Iterable[int]) -> str:
        """A character that the model left unfinished is left out."""
        return self.to_bytes(ids).decode(errors="ignore")

    def encode(self, text: str) -> list[int]:
        """Text stays text: "<|endoftext|>" is spelled out, and is never the control token."""
        added = "|".join(map(re.escape, sorted(self.added, key=len, reverse=True)))
        ids: list[int] = []
        try:
            for part in re.split(f"({added})", text) if added else [text]:
                ids += [self.added[part]] if part in self.added else self.bpe.encode(part)
        except ValueError as error:  # the pattern gives up on an enormous run of white space
            raise InputError(f"a text of {len(text)} characters cannot be tokenized ({error})") from error
        return ids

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
