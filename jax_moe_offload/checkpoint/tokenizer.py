"""A checkpoint's tokenizer, and the ids that end its answers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import tokenizers

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.folder import (
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    MAX_JSON_BYTES,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    Folder,
    damaged,
    read_text,
)
from jax_moe_offload.checkpoint.special_tokens import DeclaredTokens
from jax_moe_offload.checkpoint.tiktoken_file import has_kimi_tokenizer, read_kimi_tokenizer
from jax_moe_offload.checkpoint.tokenizer_classes import tokenizer_class

_CONVERSATION_FILES = CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, CHAT_TEMPLATE


class Tokenizer:
    """Text to token ids and back, from a `tokenizer.json` and the files beside it.

    Attributes:
        folder: the files with the chat template and the sampling defaults, as they were when this was made.
        named_tokens: the text of `eos_token`, `bos_token` and their like.
        eos_id: the id of `eos_token`.
        special_ids: those that `decode` leaves out.
    """

    def __init__(self, path: Path) -> None:
        folder = Folder(path.parent)
        self.folder = folder.hold(_CONVERSATION_FILES)
        text = read_text(path, MAX_JSON_BYTES)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The package raises nothing narrower.
            raise damaged(path, f"it is not a tokenizer ({error})") from error
        # Settings left from training would silently cut or pad a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        settings = self.folder.read_optional_json(TOKENIZER_CONFIG)
        kind = tokenizer_class(self.folder.read_optional_json(CONFIG), settings)
        if kind and not kind.fits(self._tokenizer):
            kind = None
        if kind:
            kind.apply(self._tokenizer, bool(settings.get("add_prefix_space")))
        defaults = kind.tokens if kind else {}
        in_file = self._tokenizer.get_added_tokens_decoder()
        declared = DeclaredTokens.read(folder, defaults, in_file)
        self.named_tokens = {name: token.content for name, token in declared.named.items()}
        vocabulary_lacks = {text for text in defaults.values() if self.token_id(text) is None}
        made_up = vocabulary_lacks - {token.content for token in declared.numbered.values()}
        self._tokenizer.add_tokens(declared.to_add(in_file))
        if kind and not kind.keeps_flags:
            self._tokenizer.add_special_tokens([token.content for token in (*declared.named.values(), *declared.extra)])
        self._tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
        self.special_ids = _special_ids(self._tokenizer)
        eos = self.named_tokens.get("eos_token")
        # A class's default that the vocabulary lacks gets an id, but no model was trained to stop with it.
        self.eos_id = None if eos is None or (eos in made_up and "eos_token" not in settings) else self.token_id(eos)

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, folder: Folder, named_tokens: Mapping[str, str]) -> Self:
        """For a finished tokenizer that has no `tokenizer.json`. `folder` has its template and sampling defaults."""
        self = cls.__new__(cls)
        self._tokenizer, self.folder, self.named_tokens = backend, folder.hold(_CONVERSATION_FILES), dict(named_tokens)
        self.special_ids = _special_ids(backend)
        self.eos_id = self.token_id(named_tokens["eos_token"]) if "eos_token" in named_tokens else None
        return self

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

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where each token of `encode(text)` starts and ends in it. Those put around the text have (0, 0)."""
        return self._tokenizer.encode(text).offsets

    def spelling(self, token_id: int) -> str | None:
        """A token as the vocabulary has it. A model's vocabulary may be padded beyond its tokenizer's."""
        return self._tokenizer.id_to_token(token_id)

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def added_tokens(self) -> dict[str, int]:
        """The ids of those that `encode` finds whole in any text, special or not."""
        return {token.content: token_id for token_id, token in self._tokenizer.get_added_tokens_decoder().items()}

    def to_json(self) -> str:
        return self._tokenizer.to_str()


def _special_ids(backend: tokenizers.Tokenizer) -> frozenset[int]:
    return frozenset(token_id for token_id, token in backend.get_added_tokens_decoder().items() if token.special)


def read_tokenizer(folder: Folder) -> Tokenizer | None:
    if not folder.has("tokenizer.json"):
        if not has_kimi_tokenizer(folder):
            return None
        backend, named_tokens = read_kimi_tokenizer(folder)
        return Tokenizer.of(backend, folder, named_tokens)
    if "added_tokens_decoder" not in folder.read_optional_json(TOKENIZER_CONFIG):  # That key replaced these files.
        folder.fetch([SPECIAL_TOKENS_MAP, ADDED_TOKENS], quiet=True)
    return Tokenizer(folder.path / "tokenizer.json")


def read_stop_ids(folder: Folder, config: Config, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Joins the stop ids of the config, the generation config and the tokenizer, which often disagree."""
    ids = config.stop_ids()
    if folder.has(GENERATION_CONFIG):
        ids += Config.read(folder, GENERATION_CONFIG).stop_ids()
    if tokenizer is not None and tokenizer.eos_id is not None:
        ids.append(tokenizer.eos_id)
    return frozenset(ids)
