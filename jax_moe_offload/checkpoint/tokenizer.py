"""A checkpoint's tokenizer, and the ids that end its answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.folder import MAX_JSON_BYTES, Folder, damaged, read_text


class Tokenizer:
    """Text to token ids and back, from a `tokenizer.json`."""

    def __init__(self, path: Path) -> None:
        self.folder = Folder(path.parent)
        text = read_text(path, MAX_JSON_BYTES)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The package raises nothing narrower.
            raise damaged(path, f"it is not a tokenizer ({error})") from error
        # Settings left from training would silently cut or pad a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` allows those that the tokenizer puts around any text, such as a start token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt has {text[error.start]!r}, which is no character; give valid UTF-8") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """Leaves out special tokens. The bytes of an unfinished character become U+FFFD."""
        return self._tokenizer.decode(list(token_ids))

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)


def read_stop_ids(folder: Folder, config: Config, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Joins the stop ids of the config, the generation config and the tokenizer, which often disagree."""
    ids = config.token_ids("eos_token_id")
    if folder.has(name := "generation_config.json"):
        ids = ids + Config.read(folder, name).token_ids("eos_token_id")
    if tokenizer is not None:
        token = special_tokens(folder.read_optional_json("tokenizer_config.json")).get("eos_token")
        if token is not None and (token_id := tokenizer.token_id(token)) is not None:
            ids = [*ids, token_id]
    return frozenset(ids)


def special_tokens(tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """The text of `eos_token`, `bos_token` and their like."""
    tokens = {}
    for name, value in tokenizer_config.items():
        match value:
            case str(token) | {"content": str(token)} if name.endswith("_token"):
                tokens[name] = token
    return tokens
