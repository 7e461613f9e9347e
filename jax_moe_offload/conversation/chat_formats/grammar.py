"""Writes grammars in llguidance's dialect of Lark."""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_ANY_TEXT = "/(?s:.*)/"
# Enough to indent. With no bound, a model that is kept from its own words may write white space for ever.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
# Otherwise llguidance tokenizes a fixed text itself, and fails if that text spells a special token.
_OPTIONS = '%llguidance {"no_forcing": true}'
_MOST_CHARACTERS = 2**22  # A definition is repeated for each parameter that refers to it.


class Grammar:
    """Its methods return expressions, and keep the rules that those refer to."""

    def __init__(self, token_ids: Mapping[str, int] | None = None) -> None:
        """`token_ids` are those of the markers that must be written as one token."""
        self._token_ids = token_ids or {}
        self._rules: dict[str, str] = {}  # names, by their bodies
        self._characters = 0

    def lark(self, start: str) -> str:
        return "\n".join([_OPTIONS, f"start: {start}", *(f"{name}: {body}" for body, name in self._rules.items())])

    def literal(self, *parts: str) -> str:
        """Neighbouring texts become one lexeme, since the lexer never goes back to try a shorter one."""
        expressions = []
        for are_tokens, group in itertools.groupby(filter(None, parts), self._token_ids.__contains__):
            if are_tokens:
                expressions += [f"<[{self._token_ids[marker]}]>" for marker in group]
            else:
                expressions.append(json.dumps("".join(group), ensure_ascii=False).replace("\x7f", "\\u007f"))
        return " ".join(expressions)

    def either(self, options: Iterable[str]) -> str:
        return self._rule("choice", " | ".join(options))

    def recursive(self, name: str, body: Callable[[str], str]) -> str:
        """A rule that refers to itself. `body` is given its name, which no other rule may have."""
        return self._rules.setdefault(body(name), name)

    def json(self, schema: Mapping[str, Any], lenient: bool = False) -> str:
        """`lenient` skips the keywords that llguidance cannot enforce, which otherwise are an error."""
        options = _JSON_OPTIONS | {"lenient": lenient, "coerce_one_of": lenient}
        return self._rule("value", f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def arguments(self, function: Mapping[str, Any]) -> str:
        """The JSON object that an OpenAI function takes."""
        schema = {**function["parameters"], "type": "object"}
        properties, required = schema.get("properties"), schema.get("required", [])
        if isinstance(properties, dict) and isinstance(required, list) and all(str(k) in properties for k in required):
            schema.setdefault("additionalProperties", False)
        return self.json(schema, lenient=not function.get("strict"))

    def text_until(self, closer: str, least: int = 0, most: int | None = None) -> str:
        """Any text of so many characters, and then `closer`."""
        text = _ANY_TEXT if (least, most) == (0, None) else f"/(?s:.{{{least},{'' if most is None else most}}})/"
        if closer in self._token_ids:
            return f"{self._rule('TEXT', text)} {self.literal(closer)}"
        early = f"{_ANY_TEXT} {self.literal(closer.strip())} {_ANY_TEXT}"
        return self._rule("TEXT", f"({text} & ~({early})) {self.literal(closer)}")

    def text_without(self, markers: Iterable[str]) -> str:
        """Any text that spells none of `markers`."""
        spelled = "".join(f" & ~({_ANY_TEXT} {json.dumps(m, ensure_ascii=False)} {_ANY_TEXT})" for m in markers)
        return self._rule("TEXT", _ANY_TEXT + spelled)

    def _rule(self, kind: str, body: str) -> str:
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise ValueError(
                f"the grammar for tools has more than {_MOST_CHARACTERS:,} characters, which is the limit;"
                " simplify their parameters"
            )
        return self._rules.setdefault(body, f"{kind}_{len(self._rules)}")


def json_grammar(schema: Mapping[str, Any]) -> str:
    grammar = Grammar()
    return grammar.lark(grammar.json(schema))
