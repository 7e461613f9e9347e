"""Gemma 4's notation for arguments: JSON, but with bare keys, and with unescaped strings between two `QUOTE`s."""

from collections.abc import Iterator
from typing import Any

from jax_moe_offload.conversation.chat_formats.grammar import ANY_TEXT, Terminal
from jax_moe_offload.conversation.chat_formats.value_grammar import JsonGrammar, other_keys
from jax_moe_offload.conversation.chat_formats.values import BARE_KEY, NOT_IN_KEY, QUOTES
from jax_moe_offload.conversation.schema.analysis import text_terminal
from jax_moe_offload.conversation.schema.model import Option, Schema

QUOTE = '<|"|>'

_OTHER_KEY = rf"/[^\s{NOT_IN_KEY}{''.join(QUOTES)}]([^{NOT_IN_KEY}]*[^\s{NOT_IN_KEY}])?/"


def with_quoted_keys(value: Any) -> Any:
    """Quotes the keys that would be misread, since Gemma's templates write every key bare."""
    if isinstance(value, dict):
        return {"".join(_key_parts(key)): with_quoted_keys(item) for key, item in value.items()}
    return [with_quoted_keys(item) for item in value] if isinstance(value, list) else value


def _key_parts(key: str) -> tuple[str, ...]:
    is_plain = key and key == key.strip() and key[0] not in QUOTES and BARE_KEY.fullmatch(key)
    return (key,) if is_plain else (QUOTE, key, QUOTE)


class GemmaGrammar(JsonGrammar):
    space = ""

    def arguments(self, schema: Schema) -> str:
        """The grammar of a call's arguments, without the braces around them."""
        return self._grammar.either(map(self.members, schema.options))

    def _constants(self, values: list[object]) -> str:
        if not isinstance(values[0], str):
            return super()._constants(values) + (' | "None"' if values == [None] else "")
        return self._quoted(" | ".join(self._grammar.spelled(str(value)) for value in values))

    def _string(self, option: Option) -> str:
        return self._quoted(ANY_TEXT if option.is_any_string else text_terminal(option, escaped=False))

    def _key(self, key: str) -> str:
        if len(_key_parts(key)) == 1:
            return self._grammar.literal(key, ":")
        return f'{self._quoted(self._grammar.spelled(key))} ":"'

    def _other_members(self, option: Option) -> Iterator[str]:
        for keys, schema in other_keys(option, escaped=False):
            bare = self._grammar.literal(Terminal(f"{_OTHER_KEY} & {keys}"), ":")
            yield f'({bare} | {self._quoted(keys)} ":") {self.value(schema)}'

    def _quoted(self, text: str) -> str:
        return f"{self._grammar.literal(QUOTE)} {self._grammar.text_until(QUOTE, text)}"
