"""The tokens that a checkpoint declares beside `tokenizer.json`, read as transformers reads them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from tokenizers import AddedToken

from jax_moe_offload.checkpoint.folder import ADDED_TOKENS, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG, Folder, damaged
from jax_moe_offload.errors import CheckpointError

_USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclasses.dataclass(frozen=True)
class DeclaredTokens:
    numbered: dict[int, AddedToken]  # by the id that they were saved with
    named: dict[str, AddedToken]  # such as "eos_token"
    extra: list[AddedToken]

    @classmethod
    def read(cls, folder: Folder, defaults: Mapping[str, str], in_file: Mapping[int, AddedToken]) -> Self:
        """`defaults` are the named tokens of the tokenizer's class, and `in_file` is what `tokenizer.json` adds."""
        settings = {**defaults, **folder.read_optional_json(TOKENIZER_CONFIG)}
        is_legacy = "added_tokens_decoder" not in settings
        extra_key = "extra_special_tokens"
        if "additional_special_tokens" in settings and not settings.get(extra_key):
            settings[extra_key] = settings.pop("additional_special_tokens")
        try:
            if not is_legacy:
                numbered = {_id(id_): _token(token) for id_, token in settings["added_tokens_decoder"].items()}
                return cls(numbered, _named(settings), _listed(settings.get(extra_key)))
            old = folder.read_optional_json(SPECIAL_TOKENS_MAP)
            extra = _listed(settings.get(extra_key)) + _listed(old.get(extra_key))
            named = _named(settings | old)
            special = {token.content for token in (*named.values(), *extra)}
            numbered = {
                _id(id_): AddedToken(text, normalized=text not in special, special=text in special)
                for text, id_ in folder.read_optional_json(ADDED_TOKENS).items()
            }
            if extra_key not in settings | old:
                extra = _listed(old.get("additional_special_tokens"))
            return cls(numbered | dict(in_file), named, extra)
        except (TypeError, ValueError, AttributeError, KeyError, OverflowError) as error:
            if isinstance(error, CheckpointError):
                raise
            files = [TOKENIZER_CONFIG, *filter(folder.has, (SPECIAL_TOKENS_MAP, ADDED_TOKENS) if is_legacy else ())]
            origin = f"{' or '.join(files)} in {folder.path}"
            raise damaged(origin, f"it declares a token wrongly ({error!r:.100})") from error

    def to_add(self, in_file: Mapping[int, AddedToken]) -> list[AddedToken]:
        """In the order that gives new tokens their ids."""
        tokens = [token for _, token in sorted(self.numbered.items())]
        known = {token.content for token in (*in_file.values(), *tokens)}
        tokens += [token for token in (*self.named.values(), *self.extra) if token.content not in known]
        named, unchanged = {token.content for token in self.named.values()}, set(map(repr, in_file.values()))
        tokens = [token for token in tokens if repr(token) not in unchanged]
        for token in tokens:
            if token.content in named:
                token.special = True
        return tokens


def _id(value: Any) -> int:
    if not 0 <= (token_id := int(value)) < 2**32:
        raise ValueError(f"no token has the id {value!s:.20}")
    return token_id


def _named(settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    values = {name: settings.get(name) for name in _USUAL_NAMES}
    values |= {name: value for name, value in settings.items() if name.endswith("_token") and _is_token(value)}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), dict):
            values |= settings[key]
    return {name: _token(value, special=True) for name, value in values.items() if value is not None}


def _is_token(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and "content" in value)


def _listed(values: object) -> list[AddedToken]:
    return [_token(value, special=True) for value in values] if isinstance(values, list) else []


def _token(value: Any, **overrides: bool) -> AddedToken:
    fields = {"content": value} if isinstance(value, str) else value
    return AddedToken(fields["content"], **{flag: fields[flag] for flag in _FLAGS if flag in fields} | overrides)
