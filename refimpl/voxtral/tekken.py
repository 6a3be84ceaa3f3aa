"""Tekken, Mistral's byte-pair encoding. Its first ids are control tokens, which no text encodes to."""

from binascii import a2b_base64
from collections.abc import Iterable
from pathlib import Path

from ..checkpoints.files import read_json
from ..errors import CheckpointError, InputError


class Tekken:
    def __init__(self, path: Path) -> None:
        import tiktoken

        self.path, data = path, read_json(path)
        try:
            config = data["config"]
            self.version, self.size = config["version"], config["default_vocab_size"]
            self.first_text = config["default_num_special_tokens"]
            self.controls = {token["token_str"]: token["rank"] for token in data["special_tokens"]}
            used = data["vocab"][: self.size - self.first_text]  # the file lists more than the model has
            self.pieces = [b""] * self.first_text + [a2b_base64(token["token_bytes"]) for token in used]
            ranks = {piece: rank for rank, piece in enumerate(self.pieces[self.first_text :])}
            if len(ranks) != self.size - self.first_text or any(bytes([i]) not in ranks for i in range(256)):
                raise ValueError("its vocabulary is incomplete")
            self.bpe = tiktoken.Encoding(
                "tekken", pat_str=config["pattern"], mergeable_ranks=ranks, special_tokens={}
            )
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{path}: not Voxtral's tokenizer ({error!r})") from error

    def control(self, name: str) -> int:
        if name not in self.controls:
            raise CheckpointError(f"{self.path}: not Voxtral's tokenizer (it has no {name} token)")
        return self.controls[name]

    def encode(self, text: str) -> list[int]:
        """A control string such as [INST] is encoded as the text that it is."""
        try:
            return [rank + self.first_text for rank in self.bpe.encode(text)]
        except ValueError as error:  # the pattern gives up on an enormous run of white space
            raise InputError(f"a text of {len(text)} characters cannot be tokenized ({error})") from error

    def to_bytes(self, tokens: Iterable[int]) -> bytes:
        """Control tokens give nothing, and so do the rows by which a model's table is padded."""
        return b"".join(self.pieces[token] for token in tokens if token < self.size)

    def decode(self, tokens: Iterable[int]) -> str:
        return self.to_bytes(tokens).decode(errors="replace")
