"""What the formats with a tag for each argument share. They write a string *bare*: without quotes or escapes."""

import re
from collections.abc import Iterator, Sequence

from jax_moe_offload.conversation.chat_formats.arguments import ArgumentWriter
from jax_moe_offload.conversation.chat_formats.grammar import ANY_TEXT, Grammar, Terminal, Unenforceable
from jax_moe_offload.conversation.chat_formats.members import Early, Members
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
        self._call, self._padding, self._line_break = call, "", "\n"
        self._space: list[str] = []

    def start_on_new_line(self, line_break: str) -> None:
        """The line break is no part of the value. If that is empty, the same one may come before the closing tag."""
        self.is_at_line_start, self._padding, self._line_break = True, line_break, line_break

    def write(self, text: str) -> None:
        if body := text.rstrip():
            self._call.write("".join(self._space) + body)
            self.is_at_line_start, self._padding, self._space = False, "", []
        self._space.append(space := text[len(body) :])
        self.is_at_line_start |= "\n" in space
        self.is_within_sentence = not self.is_at_line_start and text[-1:] in " `'\"(>"

    def end(self, lines: int, indented: bool = True) -> None:
        """Drops up to `lines` line breaks at the end, which belong to the format, and the indents after them."""
        space = self._padding + "".join(self._space)
        for _ in range(lines):
            before, line_break, indent = space.rpartition("\n")
            if line_break and not (indent.strip(" \t") if indented else indent):
                space = before.removesuffix(self._line_break[:-1])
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
        with_text: dict[str, list[Option]] = {}  # the branches of a union in which a key may be free text
        for option in schema.options:
            for key, value in option.properties.items():
                if any(one.type == "string" and one.values is None for one in value.options):
                    with_text.setdefault(key, []).append(option)
        return self._grammar.either(self._parameters(option, with_text) for option in schema.options)

    def _parameters(self, option: Option, with_text: dict[str, list[Option]]) -> str:
        declared = {key: self._declared(key, schema) for key, schema in option.properties.items() if schema.options}
        others = [self._parameter(f"{_OTHER_KEY} & {key}", schema) for key, schema in other_keys(option, escaped=False)]
        early = list(self._undecided(option, with_text))
        return Members(self._grammar, option, declared, others, early=early).expression()

    def _undecided(self, option: Option, with_text: dict[str, list[Option]]) -> Iterator[Early]:
        """While another branch may read a key as text, the lexer follows only that, and would lose this branch.

        So until a constant has ruled the other out, the value is text here too. The parser then checks a strict call.
        """
        for key, schema in option.properties.items():
            rivals = [other for other in with_text.get(key, ()) if other is not option]
            if rivals and (start := _start_of_several_lexemes(schema)):
                deciding = [one for one in option.properties if all(_differ(option, other, one) for other in rivals)]
                value = self._text(f"{start} {ANY_TEXT}")
                yield Early(key, self._tagged(self._grammar.spelled(key), value), deciding)

    def _declared(self, key: str, schema: Schema) -> str:
        if not key or not KEY.fullmatch(key):
            raise Unenforceable(f"this model's format cannot write the key {key!r:.80}")
        return self._parameter(self._grammar.spelled(key), schema)

    def _parameter(self, key: str, schema: Schema) -> str:
        grammar = self._grammar
        values = grammar.deferred((TagGrammar, *schema.options), lambda: " | ".join(self._values(schema)))
        return self._tagged(key, values)

    def _tagged(self, key: str, value: str) -> str:
        literal = self._grammar.literal
        return f"{literal(*self._before, Terminal(key), *self._after)} {value} {literal(self._gap)}"

    def _values(self, schema: Schema) -> list[str]:
        if any(option.is_any_string for option in schema.options):
            return [self._text(ANY_TEXT)]  # It spells all the others too.
        return [value for option in schema.options for value in self._option(option, schema)]

    def _option(self, option: Option, schema: Schema) -> list[str]:
        grammar = self._grammar
        if option.values is not None or option.type in ("boolean", "null"):
            values = option.values or ([None] if option.type == "null" else [True, False])
            texts = [value if isinstance(value, str) else to_json(value) for value in values]
            spellings = texts if option.type == "string" else [one for t in texts for one in _WORDS.get(t, [t])]
            return [grammar.closed(" | ".join(map(grammar.spelled, spellings)), self._closer, self._padding)]
        if option.type == "string":
            # The lexer never goes back. Had it begun a string, it could not end up with a value of several lexemes.
            apart = f" & ~({start} {ANY_BYTES})" if (start := _start_of_several_lexemes(schema)) else ""
            return [self._text(text_terminal(option, escaped=False) + apart)]
        if terminal := number_terminal(option):
            return [grammar.closed(terminal, self._closer, self._padding)]
        return [f"{JsonGrammar(grammar).option(option)} {grammar.literal(self._padding, self._closer)}"]

    def _text(self, text: str) -> str:
        return self._grammar.text_until(self._closer, text, self._padding)


def _start_of_several_lexemes(schema: Schema) -> str | None:
    """A terminal for the first character of those of its values that are more than one lexeme, if it has any."""
    starts = [_STARTS[one.type] for one in schema.options if one.type in _STARTS and number_terminal(one) is None]
    return f"/{'|'.join(starts)}/" if starts else None


def _differ(option: Option, other: Option, key: str) -> bool:
    """Whether the key has only constants in one branch, and the other branch takes none of them."""
    theirs = other.schemas_of(key)[0]
    return all(one.values and not any(map(theirs.accepts, one.values)) for one in option.properties[key].options)
