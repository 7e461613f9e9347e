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
# llguidance follows rules by recursion. A much longer chain overflows its stack and ends the process.
_MOST_DEPTH = 800
_RULE = re.compile(r"\br_[0-9]+\b")
_LITERAL = re.compile(r'"(?:\\.|[^"\\])*"')


class Unenforceable(Exception):
    """No grammar can be written, for the reason that is its argument."""


class Terminal(str):
    """A Lark expression for one lexeme. `Grammar.literal` inserts it as it is, and quotes a plain `str`."""


class Grammar:
    """Builds one grammar. Its methods return Lark expressions, and it keeps the rules that those refer to."""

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

    def is_token(self, marker: str) -> bool:
        return marker in self._token_ids

    def spelled(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def literal(self, *parts: str) -> str:
        """The expression for these parts in a row. Adjacent texts become one lexeme, as the lexer never backtracks."""
        expressions = []
        for are_tokens, group in itertools.groupby(filter(None, parts), self.is_token):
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
        return self.closed(text, closer, padding)

    def closed(self, text: str, closer: str, padding: str = "") -> str:
        """`text_until`, for a terminal that cannot hold the closer.

        The lexeme is lazy: it ends at its first match. A lazy lexeme shuts out a greedy one in the same place, so
        every alternative to it must be lazy too.
        """
        if self.is_token(closer):
            return f"{self._rule('T', text)} {self.literal(closer)}"
        # The padding is optional after free text. A constrained text needs it, or its own last line break could be
        # mistaken for the padding.
        gap = padding and self.spelled(padding) + "?" * (text == ANY_TEXT)
        name = self._rule("r", self._rule("T", f"({text}) {gap} {self.spelled(closer)}"))
        self._heads[name] = "[lazy]"
        return name

    def text_without(self, markers: Iterable[str]) -> Terminal:
        """A terminal for any text that spells none of `markers`."""
        spelled = "".join(f" & ~({ANY_TEXT} {self.spelled(marker)} {ANY_BYTES})" for marker in markers)
        return Terminal(ANY_TEXT + spelled)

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
        """Refuses a chain of rules that would overflow llguidance's stack, by visiting them in the same order."""
        seen, trail = set(), [iter(_references(start))]
        while trail:
            if (name := next(trail[-1], None)) is None:
                trail.pop()
            elif name not in seen:
                seen.add(name)
                trail.append(iter(_references(self._bodies[name])))
            if len(trail) > _MOST_DEPTH:
                raise Unenforceable("its $ref or prefixItems form too long a chain")


def _references(body: str) -> list[str]:
    return _RULE.findall(_LITERAL.sub("", body))
