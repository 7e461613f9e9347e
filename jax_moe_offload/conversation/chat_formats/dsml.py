"""DeepSeek-V4's format: MiniMax-M2's tags with one token inside each, and with a note of which values are strings."""

from jax_moe_offload.conversation.chat_formats.grammar import Grammar, Terminal
from jax_moe_offload.conversation.chat_formats.parameters import TagGrammar
from jax_moe_offload.conversation.chat_formats.tagged_calls import MiniMax
from jax_moe_offload.conversation.schema.model import Schema

TOKEN = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"  # It is not special, so it is read as text.
_KIND = " string="


class Dsml(MiniMax):
    """`<invoke name="f"><parameter name="k" string="true">v</parameter></invoke>`, all in one `<tool_calls>`."""

    openers, closers, continuers = (f"<{TOKEN}tool_calls>",), (f"</{TOKEN}tool_calls>",), (f"<{TOKEN}invoke",)
    parameter, end_parameter, end_function = f"<{TOKEN}parameter", f"</{TOKEN}parameter>", f"</{TOKEN}invoke>"

    def split_label(self, label: str) -> tuple[str, bool]:
        key, has_kind, kind = label.rpartition(_KIND)
        return (key, "true" in kind) if has_kind else (label, False)

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        """The schema decides a value's type, whatever `string=` says. An empty call may hold a blank line."""
        before, after = self.label
        kind = after, _KIND, Terminal(r'"\"true\">" | "\"false\">"')
        tags = TagGrammar(grammar, (self.parameter, before), kind, f"{self.end_parameter}\n")
        start = grammar.literal(*self.continuers, before, name, after, ">\n")
        end = grammar.literal(Terminal(r'"\n"?'), self.end_function, "\n")
        return f"{start} {tags.arguments(arguments)} {end}"

    def text_and_calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        """The opener is several tokens of plain text, so it is made the end of the lexeme before it."""
        calls = f'{grammar.text_until(*self.openers)} "\\n" {call}{"" if only_one else "+"}'
        text = grammar.literal(grammar.text_without(self.openers))
        return f"({calls} {grammar.literal(*self.closers)} | {text})?"
