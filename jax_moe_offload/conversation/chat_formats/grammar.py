"""Writes grammars in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from jax_moe_offload.conversation.schema.patterns import ANY_BYTES, is_tractable

ANY_TEXT = "/(?s:.*)/"

# Otherwise llguidance tokenizes a fixed text itself, and fails if that text spells a special token.
_OPTIONS = '%llguidance {"no_forcing": true}'
# With no white space of its own, a scalar shares the lexer with the rules around it.
_SCALAR_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
_MOST_CHARACTERS = 2**22
_MOST_DEPTH = (
    800  # llguidance follows rules by recursion. A much longer chain overflows its stack and ends the process.
)
_RULE = re.compile(r"\br_[0-9]+\b")
_LITERAL = re.compile(r'"(?:\\.|[^"\\])*"')


class Unenforceable(Exception):
    """No grammar can be written, for the reason that is its argument."""


class Terminal(str):
    """An expression for one lexeme, where plain text could stand."""


class Grammar:
    """Its methods return expressions, and keep the rules that those refer to."""

    def __init__(self, token_ids: Mapping[str, int] | None = None) -> None:
        """`token_ids` are those of the markers that must be written as one token."""
        self._token_ids = token_ids or {}
        self._names: dict[Hashable, str] = {}
        self._bodies: dict[str, str] = {}  # by name
        self._heads: dict[str, str] = {}  # what follows a rule's name
        self._pending: list[tuple[str, Callable[[], str]]] = []
        self._characters = 0

    def lark(self, start: str) -> str:
        while self._pending:
            name, body = self._pending.pop()
            self._define(name, body())
        self._check_depth(start)
        rules = (f"{name}{self._heads.get(name, '')}: {body}" for name, body in self._bodies.items())
        return "\n".join([_OPTIONS, f"start: {start}", *rules])

    def spelled(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def literal(self, *parts: str) -> str:
        """Neighbouring texts become one lexeme, since the lexer never goes back to try a shorter one."""
        expressions = []
        for are_tokens, group in itertools.groupby(filter(None, parts), self._token_ids.__contains__):
            run = list(group)
            if are_tokens:
                expressions += [f"<[{self._token_ids[marker]}]>" for marker in run]
            elif any(isinstance(part, Terminal) for part in run):
                spelled = (f"({part})" if isinstance(part, Terminal) else self.spelled(part) for part in run)
                expressions.append(self._rule("T", " ".join(spelled)))
            else:
                expressions.append(self.spelled("".join(run)))
        return " ".join(expressions)

    def either(self, options: Iterable[str]) -> str:
        return self._rule("r", " | ".join(option or '""' for option in options))

    def deferred(self, key: Hashable, body: Callable[[], str], parametric: bool = False) -> str:
        """A rule that is written later, once for each `key`. So rules may refer to each other, and to themselves."""
        if key not in self._names:
            self._names[key] = f"r_{len(self._names)}"
            self._pending.append((self._names[key], body))
            self._heads[self._names[key]] = "::_" if parametric else ""
        return self._names[key]

    def scalar(self, schema: Mapping[str, Any]) -> str:
        """A string or a number in JSON, as llguidance's own compiler for schemas writes it."""
        return self._rule("r", f"%json {json.dumps({**schema, 'x-guidance': _SCALAR_OPTIONS})}")

    def text_until(self, closer: str, text: str = ANY_TEXT, padding: str = "") -> str:
        """A text that matches the terminal `text`, and then `padding` and `closer`."""
        spelled = self.spelled(closer)
        # The first closer ends it, unless the text may not end there. Then it would count as part of the text.
        if text != ANY_TEXT and is_tractable(apart := f"({text}) & ~({ANY_TEXT} {spelled} {ANY_BYTES})"):
            text = apart
        if closer in self._token_ids:
            return f"{self._rule('T', text)} {self.literal(closer)}"
        # A closer without its padding closes too, unless a line break of the text's own could then pass for that.
        gap = padding and self.spelled(padding) + "?" * (text == ANY_TEXT)
        name = self._rule("r", self._rule("T", f"({text}) {gap} {spelled}"))
        self._heads[name] = "[lazy]"
        return name

    def text_without(self, markers: Iterable[str]) -> str:
        """Any text that spells none of `markers`."""
        spelled = "".join(f" & ~({ANY_TEXT} {self.spelled(marker)} {ANY_TEXT})" for marker in markers)
        return self._rule("T", ANY_TEXT + spelled)

    def _rule(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = f"{kind}_{len(self._names)}"
            self._define(self._names[kind, body], body)
        return self._names[kind, body]

    def _define(self, name: str, body: str) -> None:
        self._bodies[name] = body
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise Unenforceable(f"its grammar has more than {_MOST_CHARACTERS:,} characters, which is the limit")

    def _check_depth(self, start: str) -> None:
        """Visits the rules in the order that llguidance will."""
        seen, trail = set(), [iter(_references(start))]
        while trail:
            if (name := next(trail[-1], None)) is None:
                trail.pop()
            elif name not in seen:
                seen.add(name)
                trail.append(iter(_references(self._bodies[name])))
            if len(trail) > _MOST_DEPTH:
                raise Unenforceable("it has too long a chain of $ref")


def _references(body: str) -> list[str]:
    return _RULE.findall(_LITERAL.sub("", body))
