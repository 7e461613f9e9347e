"""Makes a call's JSON arguments from the keys and values that a parser finds, typed by the tool's schema."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from jax_moe_offload.conversation.chat_formats.scanner import Malformed
from jax_moe_offload.conversation.chat_formats.turn import Turn, parse_json
from jax_moe_offload.conversation.chat_formats.values import literal, to_json
from jax_moe_offload.conversation.schema.model import ANYTHING, Option, Schema


class ArgumentWriter:
    """Writes one call's arguments as JSON. A value streams if its type is certain, and is otherwise held until whole.

    Attributes:
        is_exact: the grammar of a strict tool holds the call, so tags are exactly as its template has them.
    """

    def __init__(self, turn: Turn, name: str, bare: bool) -> None:
        """`bare` values are plain text, in which only the schema tells the string "1" from 1. Others are JSON."""
        turn.start_call(name)
        turn.write_arguments("{")
        self.is_held_by_grammar = turn.is_held_by_grammar
        self.is_exact = self.is_held_by_grammar and turn.expected.is_strict(name)
        self._turn, self._bare, self._separator = turn, bare, ""
        self._objects = [option for option in turn.expected.schema_of(name).options if option.type == "object"]
        self._given: dict[str, str] = {}
        self._streamed: set[str] = set()
        self._undecided: list[str] = []  # keys whose types depend on the branch of a union
        self._doubts: list[str | None] = []  # see `doubt`
        self._may_repeat, self._is_rejected = self.is_held_by_grammar, False
        self._key: str | None = None
        self._value = io.StringIO()
        self._schema, self._streams = ANYTHING, False

    def declares(self, key: str) -> bool:
        return any(key in option.properties for option in self._objects)

    def awaits(self, key: str) -> bool:
        """Whether the tool takes this key, and has not had it."""
        is_taken = self.declares(key) or any(option.is_open for option in self._objects)
        return is_taken and key not in self._given and key != self._key

    @property
    def has_required(self) -> bool:
        return any(option.required <= self._given.keys() for option in self._objects)

    @property
    def lacks_quotes(self) -> bool:
        """Whether a string is due, and the JSON value so far is something else."""
        return self._schema.types == {"string"} and not self._streams

    def doubt(self, key: str | None = None) -> None:
        """Notes that a missing tag may have merged `key`, or any key, into this value.

        If the call then ends without that key, it is returned as text.
        """
        if not self.is_held_by_grammar:
            self._doubts.append(key)

    def reject(self) -> None:
        """Makes the call text, because the end of this value is ambiguous."""
        self._is_rejected = not self.is_held_by_grammar

    def note_repair(self) -> None:
        """Notes that the next key, and no closing tag, ended this value.

        If a key then comes twice, that reading was wrong, and the call is returned as text.
        """
        self._may_repeat = False

    def start_value(self, key: str, is_string: bool = False) -> None:
        """`is_string` is the model's own label for a bare value. It counts if the schema allows any string there."""
        self._key, self._value, self._streams = key, io.StringIO(), False
        self._schema = _schema_for(self._objects, key)
        options = self._schema.options
        is_string &= len(self._objects) < 2 and any(option.is_any_string for option in options)
        if is_string or (self._bare and all(option.type == "string" and option.values is None for option in options)):
            self._start_streaming('"')

    def write(self, text: str) -> None:
        if not self._bare and text and not self._value.tell():
            fits = "string" in self._schema.types if text[0] == '"' else self._schema.types != {"string"}
            if fits:
                self._start_streaming("")
        self._value.write(text)
        if self._streams:
            self._turn.write_arguments(to_json(text)[1:-1] if self._bare else text)

    def end_value(self) -> None:
        assert self._key is not None
        key, text, self._key = self._key, self._value.getvalue(), None
        if self._given.get(key, text) != text and not self._may_repeat:
            raise Malformed  # Two calls have run together, or a value was cut in two.
        self._given[key] = text
        if self._streams:
            self._turn.write_arguments('"' if self._bare else "")
        elif len(self._objects) > 1:
            self._undecided.append(key)
        else:
            self._write_member(key, self._typed(key, self._objects))

    def end_call(self) -> None:
        lacking = {key for option in self._objects for key in option.properties} - self._given.keys()
        if self._is_rejected or any(key in lacking if key is not None else lacking for key in self._doubts):
            raise Malformed
        if self._undecided:
            objects = next(([option] for option in self._objects if self._fits(option)), self._objects)
            for key in self._undecided:
                self._write_member(key, self._typed(key, objects))
        self._turn.end_call("}")

    def _fits(self, option: Option) -> bool:
        """Whether the arguments can be read as this branch of a union."""
        if not option.required <= self._given.keys():
            return False
        arguments = {key: self._given[key] if self._bare else parse_json(self._given[key]) for key in self._streamed}
        typed = {key: self._typed(key, [option]) for key in self._undecided}
        return option.accepts(arguments | {key: parse_json(text) for key, text in typed.items() if text is not None})

    def _typed(self, key: str, objects: list[Option]) -> str | None:
        """The JSON of a value that was held, or None to leave it out."""
        text, schema = self._given[key], _schema_for(objects, key)
        if not self._bare and not text.startswith('"'):
            if text:  # Where a string is due, a number or a boolean has lost its quotes.
                return to_json(text) if schema.types == {"string"} and text[0] not in "[{n" else text
            if "string" in schema.types:
                raise Malformed
        elif not self._bare:
            if "string" in schema.types:
                return text
            text = parse_json(text)
        if not text.strip() and not schema.accepts(text):
            if not all(key in option.required for option in objects):
                return None
            return "null" if "null" in schema.types else to_json(text)
        return typed(text, schema)

    def _start_streaming(self, opening: str) -> None:
        assert self._key is not None
        self._streams = True
        self._streamed.add(self._key)
        self._write_member(self._key, opening)

    def _write_member(self, key: str, value: str | None) -> None:
        if value is not None:
            self._turn.write_arguments(f"{self._separator}{to_json(key)}: {value}")
            self._separator = ", "


def typed(text: str, schema: Schema) -> str:
    """The JSON for a bare text: its first reading that the schema accepts, or else the first of a type that it has."""
    readings = list(_readings(text, is_untyped=schema.options == ANYTHING.options))
    accepted = (json for json, value in readings if schema.accepts(value))
    of_its_type = (json for json, value in readings if any(option.has_type_of(value) for option in schema.options))
    return next(accepted, None) or next(of_its_type, None) or readings[0][0]


def _readings(text: str, is_untyped: bool) -> Iterator[tuple[str, Any]]:
    """The ways to read a bare text, each as JSON and as a value, the likeliest first."""
    word = text.strip()
    written = _literals(word)
    quoted = [(json, value) for json, value in written if isinstance(value, str)]
    # Without a schema, `['a']` and `(1)` may as well be code, which is text.
    if not quoted and not (is_untyped and word.startswith(("[", "{", "(")) and not _is_json(word)):
        yield from written
    yield from ((to_json(text), text), (to_json(word), word), *quoted)
    for _, inner in quoted:
        yield from _literals(inner)
    if word.isalpha():
        yield from _literals(word.capitalize()) or _literals(word.lower())


def _literals(text: str) -> list[tuple[str, Any]]:
    """The JSON and the value that the text spells, as a list of one, or else an empty list."""
    with contextlib.suppress(Malformed):
        if json := literal(text):
            return [(json, parse_json(json))]
    return []


def _is_json(text: str) -> bool:
    with contextlib.suppress(Malformed):
        return parse_json(text) is not None
    return False


def _schema_for(objects: list[Option], key: str) -> Schema:
    """The schema of a key's value, over all branches. A key that the tool does not take may have any value."""
    options = [one for option in objects for one in option.schemas_of(key)[0].options]
    return Schema(list(dict.fromkeys(options))) if options else ANYTHING
