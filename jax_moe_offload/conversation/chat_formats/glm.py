"""GLM's format: `<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`."""

from collections.abc import Iterable

from jax_moe_offload.conversation.chat_formats.arguments import ArgumentWriter
from jax_moe_offload.conversation.chat_formats.base import ChatFormat
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.parameters import KEY, BareValue, TagGrammar
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Expected, Turn
from jax_moe_offload.conversation.schema.model import Schema

BEGIN, END = "<tool_call>", "</tool_call>"
BEGIN_KEY, END_KEY, BEGIN_VALUE, END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm(ChatFormat):
    openers, closers, markers = (BEGIN,), (END,), (BEGIN_KEY, END_KEY, BEGIN_VALUE, END_VALUE)
    stop_markers = ("<|observation|>",)

    @property
    def _gap(self) -> str:
        """What separates two tags: a newline before GLM-4.7, and nothing since."""
        return "" if END_KEY + BEGIN_VALUE in self.source else "\n"

    def read_call(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        name, key = (yield from scanner.name()), None
        yield from scanner.space()
        if not (yield from scanner.sees(BEGIN_KEY, END)):
            if turn.is_guess:
                raise Malformed
            if not (name in turn.expected.tools and (yield from scanner.ends_or_sees(BEGIN))):
                name, key = _name_and_key(name + (yield from scanner.run(KEY)), turn.expected)
                yield from scanner.expect(END_KEY)
        call = ArgumentWriter(turn, name, bare=True)
        while key is not None or not (yield from scanner.ends_or_sees(END, BEGIN)):
            call.start_value((yield from _read_key(scanner, call)) if key is None else key)
            if not (yield from scanner.attempt(scanner.next_of(BEGIN_VALUE))) and self._gap:
                yield from scanner.accept(self._gap)
            yield from self._read_value(scanner, call)
            call.end_value()
            key = None
        if scanner.exhausted and not call.has_required:
            raise Malformed
        call.end_call()

    def bare_starts(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(names)

    def _read_value(self, scanner: Scanner, call: ArgumentWriter) -> Reading[None]:
        value = BareValue(call)
        while sign := (yield from scanner.up_to((END_VALUE, BEGIN_KEY, BEGIN_VALUE, END), value.write)):
            place = scanner.place
            if (yield from scanner.accept(END_VALUE)):
                return value.end(lines=0)
            if (yield from scanner.ahead(_ends_value(scanner, call))):
                call.note_repair()
                return value.end(lines=len(self._gap))
            yield from scanner.accept(sign)
            value.write(scanner.since(place))
        raise Malformed

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        tags = TagGrammar(grammar, (BEGIN_KEY,), (END_KEY, self._gap, BEGIN_VALUE), END_VALUE, gap=self._gap)
        return f"{grammar.literal(BEGIN, name, self._gap)} {tags.arguments(arguments)} {grammar.literal(END)}"

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        return call if only_one else f'{call} ("\\n"? {call})*'


class Laguna(Glm):
    stop_markers = ("</assistant>",)

    @property
    def _gap(self) -> str:
        """A newline separates the tags in Laguna XS's templates, and nothing does in Laguna S's."""
        return "\n" if END_KEY + "\\n" in self.source else ""


def _read_key(scanner: Scanner, call: ArgumentWriter) -> Reading[str]:
    """Reads an argument's key. One of the two tags around it may be missing."""
    yield from scanner.accept(BEGIN_KEY)
    key = yield from scanner.run(KEY)
    if not key or not ((yield from scanner.next_of(END_KEY)) or (yield from scanner.sees(BEGIN_VALUE))):
        raise Malformed
    return key if call.declares(key) else key.strip()


def _name_and_key(joined: str, expected: Expected) -> tuple[str, str]:
    """Splits a tool's name from its first key where `<arg_key>` is missing, by the declared tools."""
    readings = [
        (name, key)
        for name in expected.tools
        if joined.startswith(name)
        and any((key := joined.removeprefix(name)) in option.properties for option in expected.schema_of(name).options)
    ]
    if len(readings) != 1:
        raise Malformed
    return readings[0]


def _ends_value(scanner: Scanner, call: ArgumentWriter) -> Reading[bool]:
    """Whether the tag that comes next shows that the value's own closing tag is missing."""
    if (yield from scanner.accept(END)):
        if not call.is_exact:
            return (yield from scanner.ends_or_sees(BEGIN))
        yield from scanner.expect(BEGIN)  # A grammar lets no answer end within a value.
        return bool((yield from scanner.name()) and (yield from scanner.next_of(BEGIN_KEY, END)))
    if (yield from scanner.accept(BEGIN_VALUE)):
        call.doubt()  # Its key has run into this value.
        return False
    key = yield from _read_key(scanner, call)
    yield from scanner.expect(BEGIN_VALUE)
    if not call.awaits(key):
        call.reject()  # It quotes a call, and so the next closing tag may be the quotation's.
    return call.awaits(key)
