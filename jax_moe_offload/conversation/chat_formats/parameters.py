"""What the formats share that write each argument on its own, with strings bare."""

import re
from collections.abc import Sequence

from jax_moe_offload.conversation.chat_formats.arguments import ArgumentWriter
from jax_moe_offload.conversation.chat_formats.grammar import ANY_TEXT, Grammar, Terminal, Unenforceable
from jax_moe_offload.conversation.chat_formats.members import Members
from jax_moe_offload.conversation.chat_formats.value_grammar import JsonGrammar, number_terminal, other_keys
from jax_moe_offload.conversation.chat_formats.values import PYTHON_WORDS, to_json
from jax_moe_offload.conversation.schema.analysis import text_terminal
from jax_moe_offload.conversation.schema.model import Option, Schema
from jax_moe_offload.conversation.schema.patterns import ANY_BYTES

KEY = re.compile(r"[^<>\n\ud800-\udfff]*")

_KEY_EDGE = r"""[^<>\s"'\x{201c}\x{201d}]"""  # A parser takes spaces and quotes there for part of the tag.
_OTHER_KEY = rf"/{_KEY_EDGE}([^<>\n]*{_KEY_EDGE})?/"
_WORDS = {word: [word, python] for python, word in PYTHON_WORDS.items()}
_STARTS = {"array": r"\[", "object": r"\{", "number": "[0-9-]", "integer": "[0-9-]"}


class BareValue:
    """Passes a value on, but for the white space at its end, which may belong to the next tag."""

    def __init__(self, call: ArgumentWriter) -> None:
        self.is_at_line_start = False
        self.is_within_sentence = False  # A tag that comes next may only be mentioned.
        self._call, self._padding = call, ""
        self._space: list[str] = []

    def start_on_new_line(self) -> None:
        """The line break is no part of the value. If that is empty, the same one may come before the closing tag."""
        self.is_at_line_start, self._padding = True, "\n"

    def write(self, text: str) -> None:
        if body := text.rstrip():
            self._call.write("".join(self._space) + body)
            self.is_at_line_start, self._padding, self._space = False, "", []
        self._space.append(space := text[len(body) :])
        self.is_at_line_start |= "\n" in space
        self.is_within_sentence = not self.is_at_line_start and text[-1:] in " `'\"(>"

    def end(self, lines: int, indented: bool = True) -> None:
        """Up to so many line breaks at the end are the format's, with the indents after them."""
        space = self._padding + "".join(self._space)
        for _ in range(lines):
            before, line_break, indent = space.rpartition("\n")
            if line_break and not (indent.strip(" \t") if indented else indent):
                space = before
        self._call.write(space[len(self._padding) :])


class TagGrammar:
    """Each parameter is `before`, its key, `after`, its value, `padding`, `closer` and `gap`."""

    def __init__(
        self,
        grammar: Grammar,
        before: Sequence[str],
        after: Sequence[str],
        closer: str,
        padding: str = "",
        gap: str = "",
    ) -> None:
        self._grammar, self._before, self._after = grammar, before, after
        self._closer, self._padding, self._gap = closer, padding, gap

    def arguments(self, schema: Schema) -> str:
        return self._grammar.either(map(self._parameters, schema.options))

    def _parameters(self, option: Option) -> str:
        declared = {key: self._declared(key, schema) for key, schema in option.properties.items() if schema.options}
        others = [self._parameter(f"{_OTHER_KEY} & {key}", schema) for key, schema in other_keys(option, escaped=False)]
        return Members(self._grammar, option, declared, others).expression()

    def _declared(self, key: str, schema: Schema) -> str:
        if not key or not KEY.fullmatch(key):
            raise Unenforceable(f"this model's format cannot write the key {key!r:.80}")
        return self._parameter(self._grammar.spelled(key), schema)

    def _parameter(self, key: str, schema: Schema) -> str:
        grammar = self._grammar
        values = grammar.deferred((TagGrammar, *schema.options), lambda: " | ".join(self._values(schema)))
        return f"{grammar.literal(*self._before, Terminal(key), *self._after)} {values} {grammar.literal(self._gap)}"

    def _values(self, schema: Schema) -> list[str]:
        if any(option.is_any_string for option in schema.options):
            return [self._text(ANY_TEXT)]  # It spells all the others too.
        return [value for option in schema.options for value in self._option(option, schema)]

    def _option(self, option: Option, schema: Schema) -> list[str]:
        grammar, end = self._grammar, (self._padding, self._closer)
        if option.values is not None or option.type in ("boolean", "null"):
            values = option.values or ([None] if option.type == "null" else [True, False])
            texts = [value if isinstance(value, str) else to_json(value) for value in values]
            spellings = texts if option.type == "string" else [one for t in texts for one in _WORDS.get(t, [t])]
            return [grammar.literal(Terminal(" | ".join(map(grammar.spelled, spellings))), *end)]
        if option.type == "string":
            # The lexer never goes back. Had it begun a string, it could not end up with a value of several lexemes.
            rivals = [_STARTS[o.type] for o in schema.options if o.type in _STARTS and number_terminal(o) is None]
            apart = f" & ~(/{'|'.join(rivals)}/ {ANY_BYTES})" if rivals else ""
            return [self._text(text_terminal(option, escaped=False) + apart)]
        if terminal := number_terminal(option):
            return [grammar.literal(terminal, *end)]
        return [f"{JsonGrammar(grammar).option(option)} {grammar.literal(*end)}"]

    def _text(self, text: str) -> str:
        return self._grammar.text_until(self._closer, text, self._padding)
