"""Formats with a tag for the function and one for each parameter: Qwen3.5's and Qwen3-Coder's, and MiniMax-M2's."""

import re

from jax_moe_offload.conversation.chat_formats.arguments import ArgumentWriter
from jax_moe_offload.conversation.chat_formats.base import ChatFormat
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.json_calls import read_json_call
from jax_moe_offload.conversation.chat_formats.parameters import KEY, BareValue, TagGrammar
from jax_moe_offload.conversation.chat_formats.scanner import NAME, Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Turn
from jax_moe_offload.conversation.schema.model import Schema

_LABEL = re.compile(r"(?:\s+name)?\s*=(.+)")
_AROUND_LABEL = " \t\r\"'\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}"


class QwenXml(ChatFormat):
    """`<tool_call><function=f><parameter=k>v</parameter></function></tool_call>`, with a newline after each part."""

    openers, closers, continuers = ("<tool_call>",), ("</tool_call>",), ("<function",)
    parameter, end_parameter, end_function = "<parameter", "</parameter>", "</function>"
    label = "=", ""  # around a name or a key
    padding = "\n"  # on each side of a value

    def read_call(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        if not (yield from scanner.accept(*self.continuers)):  # These models were also trained on calls in JSON.
            return (yield from read_json_call(scanner, turn, self))
        if not NAME.fullmatch(name := (yield from _read_label(scanner)).strip(_AROUND_LABEL)):
            raise Malformed
        call = ArgumentWriter(turn, name, bare=True)
        while True:
            is_on_own_line = "\n" in (yield from scanner.space())
            if not (yield from scanner.accept(self.parameter)):
                break
            call.start_value(*(yield from self.read_key(scanner, call)))
            yield from _Parameter(self, scanner, call, is_on_own_line).read()
            call.end_value()
        if not (yield from scanner.accept(self.end_function)):
            is_over = yield from scanner.ends_or_sees(*self.closers, *self.openers, *self.continuers)
            if not is_over or (scanner.exhausted and not call.has_required):
                raise Malformed
        call.end_call()

    def read_key(self, scanner: Scanner, call: ArgumentWriter) -> Reading[tuple[str, bool]]:
        """The rest of a parameter's opening tag: its key, and whether it calls the value a string."""
        label, is_string = self.split_label((yield from _read_label(scanner)))
        spellings = label, label.removeprefix('"').removesuffix('"')
        return next(filter(call.declares, spellings), label.strip(_AROUND_LABEL)), is_string

    def split_label(self, label: str) -> tuple[str, bool]:
        return label, False

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        before, after = self.label
        start = grammar.literal(*self.continuers, before, name, after, ">\n")
        tags = TagGrammar(
            grammar,
            (self.parameter, before),
            (after, ">", self.padding),
            f"{self.end_parameter}\n",
            padding=self.padding,
        )
        end = grammar.literal(self.end_function, "\n")
        return f"{start} {tags.arguments(arguments)} {end}"

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        """Nemotron writes a newline after its last call too, which must not commit it to another."""
        calls = super().calls_grammar(grammar, self._enclosed(grammar, call), only_one)
        return calls if only_one else f'{calls} "\\n"?'

    def _enclosed(self, grammar: Grammar, calls: str) -> str:
        start = grammar.literal(*self.openers, "\n")
        return f"{start} {calls} {grammar.literal(*self.closers)}"


class MiMo(QwenXml):
    """Qwen's tags, but with no newline around a value, and an optional one between two calls."""

    padding = ""

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        call = self._enclosed(grammar, call)
        return call if only_one else f'{call} ("\\n"? {call})*'


class MiniMax(QwenXml):
    """`<invoke name="f"><parameter name="k">v</parameter></invoke>` for each call, all in one `<minimax:tool_call>`."""

    openers, closers, continuers = ("<minimax:tool_call>",), ("</minimax:tool_call>",), ("<invoke",)
    end_function, label, padding = "</invoke>", (' name="', '"'), ""

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        return self._enclosed(grammar, call if only_one else f"{call}+")


class _Parameter:
    """Finds the end of one value. Nothing in it is escaped, so only what follows a tag shows whether it is text."""

    def __init__(self, tags: QwenXml, scanner: Scanner, call: ArgumentWriter, is_on_own_line: bool) -> None:
        self._tags, self._scanner, self._call, self._is_on_own_line = tags, scanner, call, is_on_own_line
        self._value = BareValue(call)
        self._open_parameters = self._open_functions = 0  # that the text itself has opened
        self._quotes_call = False

    def read(self) -> Reading[None]:
        tags, scanner, value = self._tags, self._scanner, self._value
        if tags.padding and (line_break := (yield from scanner.accept(tags.padding, "\r\n"))):
            value.start_on_new_line(line_break)
        signs = tags.end_parameter, tags.parameter, tags.end_function, *tags.continuers, *tags.closers
        ends_at = self._ends_exactly_at if self._call.is_exact else self._ends_at
        while sign := (yield from scanner.up_to(signs, value.write)):
            place = scanner.place
            if not (yield from scanner.ahead(ends_at(sign))):
                yield from scanner.accept(sign)
                value.write(scanner.since(place))
            elif (yield from scanner.accept(tags.end_parameter)):
                return value.end(lines=len(tags.padding), indented=not self._call.is_exact)
            else:
                self._call.note_repair()
                return value.end(lines=len(tags.padding) + 1)
        raise Malformed

    def _ends_exactly_at(self, sign: str) -> Reading[bool]:
        """Whether a strict tool's value ends at `sign`.

        A grammar cannot force a free string to end, so the closing tag may be missing. Another tag at the start of a
        line shows that.
        """
        tags, scanner = self._tags, self._scanner
        yield from scanner.accept(sign)
        if sign == tags.end_parameter:
            return bool((yield from scanner.accept("\n")))
        if not self._value.is_at_line_start:
            return False
        if sign == tags.parameter:
            key = yield from self._read_key()
            return self._call.declares(key) and self._call.awaits(key)
        self._quotes_call |= sign in tags.continuers
        if sign != tags.end_function or self._quotes_call:
            return False
        return bool((yield from scanner.next_of(*tags.closers, *tags.continuers)))

    def _ends_at(self, sign: str) -> Reading[bool]:
        tags, scanner = self._tags, self._scanner
        yield from scanner.accept(sign)
        if sign in tags.continuers:
            if self._value.is_at_line_start and not self._call.is_held_by_grammar:
                yield from _read_label(scanner)
                self._open_functions, self._quotes_call = self._open_functions + 1, True
        elif self._open_functions:
            self._open_functions -= sign == tags.end_function
        elif sign == tags.end_parameter:
            return (yield from self._is_closer())
        elif sign == tags.parameter:
            return (yield from self._is_next_parameter())
        elif not self._quotes_call:
            later = (*tags.closers, *tags.continuers) if sign == tags.end_function else ()
            return (yield from scanner.ends_or_sees(*tags.openers, *later))
        return False

    def _is_closer(self) -> Reading[bool]:
        tags, scanner = self._tags, self._scanner
        gap, is_paired = (yield from scanner.space()), self._open_parameters > 0
        if self._call.is_held_by_grammar and gap.startswith("\n"):
            return True
        self._open_parameters -= is_paired
        if (yield from scanner.accept(tags.parameter)):
            if key := (yield from scanner.attempt(self._read_key())):
                return not is_paired or self._call.awaits(key)
        elif (yield from scanner.ends_or_sees(tags.end_function, *tags.continuers, *tags.closers, *tags.openers)):
            return True
        if not is_paired and ("\n" in gap or not self._is_on_own_line):
            self._call.doubt()  # The next value may have lost its opening tag.
        return False

    def _is_next_parameter(self) -> Reading[bool]:
        key = yield from self._read_key()
        if self._call.awaits(key):
            if not (self._is_on_own_line and self._value.is_within_sentence):
                return True
            self._call.doubt(key)
        self._open_parameters += 1
        return False

    def _read_key(self) -> Reading[str]:
        return (yield from self._tags.read_key(self._scanner, self._call))[0]


def _read_label(scanner: Scanner) -> Reading[str]:
    """The rest of an opening tag, in either family's style, with or without quotes."""
    found = _LABEL.fullmatch((yield from scanner.run(KEY)))
    if not found or not ((yield from scanner.accept(">")) or (yield from scanner.sees("\n"))):
        raise Malformed
    return found[1]
