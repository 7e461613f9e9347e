"""Writes the grammar of a schema's values in JSON. llguidance's own would fix the order of an object's keys."""

import math
from collections.abc import Iterator

from jax_moe_offload.conversation.chat_formats.grammar import Grammar, Terminal
from jax_moe_offload.conversation.chat_formats.members import Members
from jax_moe_offload.conversation.chat_formats.values import NUMBER, to_json
from jax_moe_offload.conversation.schema import patterns
from jax_moe_offload.conversation.schema.analysis import text_terminal, whole_range
from jax_moe_offload.conversation.schema.model import Option, Schema


class JsonGrammar:
    # Enough to indent. With no bound, a model that is kept from its own words may write white space for ever.
    space = r"(?: |\n[ \t]{0,40})?"

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar

    def value(self, schema: Schema) -> str:
        """The schema must allow something."""
        options = [self.option(option) for option in schema.options]
        return options[0] if len(options) == 1 else self._grammar.either(options)

    def option(self, option: Option) -> str:
        return self._grammar.deferred((type(self).__name__, option), lambda: self._body(option))

    def members(self, option: Option) -> str:
        """Of an object, without its braces."""
        declared = {key: f"{self._key(key)} {self.value(s)}" for key, s in option.properties.items() if s.options}
        return Members(self._grammar, option, declared, list(self._other_members(option)), self._sign(",")).expression()

    def _body(self, option: Option) -> str:
        if option.values is not None or option.type in ("boolean", "null"):
            return self._constants(option.values or ([None] if option.type == "null" else [True, False]))
        if option.type == "string":
            return self._string(option)
        if option.type == "array":
            return f"/\\[{self.space}/ {self._items(option)} /{self.space}\\]/"
        if option.type == "object":
            return f"/\\{{{self.space}/ {self.members(option)} /{self.space}\\}}/"
        if terminal := number_terminal(option):
            return self._grammar.literal(terminal)
        step = {} if option.multiple_of is None else {"multipleOf": option.multiple_of}
        return self._grammar.scalar({"type": option.type, **option.bounds, **step})

    def _constants(self, values: list[object]) -> str:
        return self._grammar.literal(Terminal(" | ".join(self._grammar.spelled(to_json(value)) for value in values)))

    def _string(self, option: Option) -> str:
        if option.patterns:
            return self._grammar.literal('"', Terminal(text_terminal(option, escaped=True)), '"')
        most = {} if option.most is None else {"maxLength": option.most}
        return self._grammar.scalar({"type": "string", "minLength": option.least, **most})

    def _key(self, key: str) -> str:
        return f"{self._grammar.spelled(to_json(key))} {self._sign(':')}"

    def _other_members(self, option: Option) -> Iterator[str]:
        for keys, schema in other_keys(option, escaped=True):
            key = self._grammar.literal('"', Terminal(keys), '"')
            yield f"{key} {self._sign(':')} {self.value(schema)}"

    def _items(self, option: Option) -> str:
        comma, possible = self._sign(","), []
        for schema in [*option.first_items, option.items][: option.most]:
            if not schema.options:
                break
            possible.append(self.value(schema))
        if not possible:
            return ""
        rest = ""
        if len(possible) > len(option.first_items):  # The last one repeats.
            most = "" if option.most is None else option.most - len(possible)
            rest = "" if most == 0 else f"({comma} {possible[-1]}){{{max(option.least - len(possible), 0)},{most}}}"
        for index, item in reversed(list(enumerate(possible))):
            run = f"{comma if index else ''} {item} {rest}"
            rest = run if index < option.least else f"{self._grammar.either([run])}?"
        return rest

    def _sign(self, sign: str) -> str:
        return f"/{self.space}{sign}{self.space}/"


def other_keys(option: Option, escaped: bool) -> Iterator[tuple[str, Schema]]:
    """Terminals for the keys that an object may have beside its properties, each with the schema of their values."""
    if not option.is_open:
        return

    def keys(pattern: str | None, escaped: bool) -> str:
        def spelled(texts: list[str]) -> str:
            return " | ".join(Grammar().spelled(to_json(text)[1:-1] if escaped else text) for text in texts)

        names = [one for one in option.other_keys.options if one.type == "string"]
        allowed = " | ".join(spelled(one.values) if one.values else text_terminal(one, escaped) for one in names)
        matching = [("" if one == pattern else "~") + patterns.terminal(one, escaped) for one in option.by_pattern]
        taken = [f"~({spelled(list(option.properties))})"] if option.properties else []
        return " & ".join([f"({allowed})", *matching, *taken])

    for pattern, schema in (*option.by_pattern.items(), (None, option.other_values)):
        if schema.options and not (option.by_pattern and patterns.matches_nothing(keys(pattern, escaped=True))):
            yield keys(pattern, escaped), schema


def number_terminal(option: Option) -> Terminal | None:
    """None for another type, and for fractions within bounds and for multiples, which are left to llguidance."""
    if option.type == "number" and not option.bounds and option.multiple_of is None:
        return Terminal(f"/{NUMBER}/")
    if option.type != "integer" or option.multiple_of is not None:
        return None
    low, high = whole_range(option)
    negative = [f"-{digits}" for digits in _naturals(max(-high, 1), -low)]
    return Terminal(f"/{'|'.join([*negative, *_naturals(max(low, 0), high)])}/")


def _naturals(first: float, last: float) -> Iterator[str]:
    """Patterns for the integers from `first` to `last`, which may be infinite."""
    if last == math.inf:
        width = len(str(first))
        yield f"[1-9][0-9]{{{width},}}"
        last = 10**width - 1
    while first <= last:
        free = 0  # digits at the end that may be any
        while first and first % 10 ** (free + 1) == 0 and first + 10 ** (free + 1) - 1 <= last:
            free += 1
        prefix, digit = divmod(first // 10**free, 10)
        top = min(9, digit + (last - first + 1) // 10**free - 1)
        yield f"{prefix or ''}[{digit}-{top}][0-9]{{{free}}}"
        first += (top - digit + 1) * 10**free
