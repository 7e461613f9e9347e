"""Formats that put each argument between tags: Qwen3.5's and Qwen3-Coder's, MiniMax-M2's and GLM's."""

import re

from jax_moe_offload.conversation.chat_formats.base import Format, Function
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.parameters import ArgumentWriter, parameters_grammar
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Turn

_KEY = re.compile(r"[^<>\n\ud800-\udfff]*")
_END_PARAMETER = "</parameter>"


class QwenXml(Format):
    """`<tool_call><function=f><parameter=k>v</parameter></function></tool_call>`, with a newline after each part."""

    openers = ("<tool_call>",)
    markers = ("</tool_call>",)
    _function, _end_function, _parameter = "<function=", "</function>", "<parameter="
    _quote = ""  # after a name or a key
    _padding = "\n"  # on each side of a value

    def read_calls(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        tag: str | None = yield from scanner.expect(self._function)
        while tag == self._function:
            name = yield from scanner.name()
            yield from scanner.expect(self._quote + ">")
            writer = ArgumentWriter(turn, name)
            tag = yield from scanner.expect(self._parameter, self._end_function)
            while tag == self._parameter:
                tag = yield from self._read_parameter(scanner, writer)
            writer.end_call()
            tag = yield from scanner.next_of(self._function, *self.markers)

    def _read_parameter(self, scanner: Scanner, writer: ArgumentWriter) -> Reading[str]:
        """Returns the tag after it. A closing tag that no other follows is part of the value."""
        writer.start_value((yield from scanner.run(_KEY)).removesuffix(self._quote))
        yield from scanner.expect(">")
        yield from scanner.accept(self._padding)
        next_tags = [gap + tag for gap in ("\n", "", "\n\n", " ") for tag in (self._parameter, self._end_function)]
        while closer := (yield from scanner.until((self._padding + _END_PARAMETER, _END_PARAMETER), writer.write)):
            if tag := (yield from scanner.accept(*next_tags)):
                writer.end_value()
                return tag.lstrip()
            writer.write(closer)
        raise Malformed

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        start = grammar.literal(f"{self._function}{function['name']}{self._quote}>\n")
        before = f"{self._parameter}{{}}{self._quote}>{self._padding}"
        parameters = parameters_grammar(grammar, function, (before,), f"{self._padding}{_END_PARAMETER}\n", "")
        end = grammar.literal(self._end_function, "\n")
        return f"{start} {parameters} {end}"

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        """Nemotron writes a newline after its last call too, which must not commit it to another."""
        calls = super().calls_grammar(grammar, self._enclosed(grammar, call), only_one)
        return calls if only_one else f'{calls} "\\n"?'

    def _enclosed(self, grammar: Grammar, calls: str) -> str:
        start = grammar.literal(*self.openers, "\n")
        return f"{start} {calls} {grammar.literal(*self.markers)}"


class MiniMax(QwenXml):
    """`<invoke name="f"><parameter name="k">v</parameter></invoke>` for each call, all in one `<minimax:tool_call>`."""

    openers = ("<minimax:tool_call>",)
    markers = ("</minimax:tool_call>",)
    _function, _end_function, _parameter = '<invoke name="', "</invoke>", '<parameter name="'
    _quote, _padding = '"', ""

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        return self._enclosed(grammar, call if only_one else f"{call}+")


class Glm(Format):
    """`<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`. Before GLM-4.7, newlines part them."""

    openers = ("<tool_call>",)
    markers = ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    stop_markers = ("<|observation|>",)

    def read_calls(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        name = yield from scanner.name()
        tag = yield from scanner.expect("<arg_key>", "</tool_call>")
        writer = ArgumentWriter(turn, name)
        while tag == "<arg_key>":
            writer.start_value((yield from scanner.run(_KEY)))
            yield from scanner.expect("</arg_key>")
            yield from scanner.expect("<arg_value>")
            if not (yield from scanner.until(("</arg_value>",), writer.write)):
                raise Malformed
            writer.end_value()
            tag = yield from scanner.expect("<arg_key>", "</tool_call>")
        writer.end_call()

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        gap = "" if "</arg_key><arg_value>" in self.source else "\n"
        start = grammar.literal("<tool_call>", function["name"], gap)
        before = "<arg_key>", "{}", "</arg_key>", gap, "<arg_value>"
        parameters = parameters_grammar(grammar, function, before, "</arg_value>", gap)
        return f"{start} {parameters} {grammar.literal('</tool_call>')}"

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        return call if only_one else f'{call} ("\\n"? {call})*'
