"""A schema's regular expressions and formats, as terminals of llguidance's Lark.

A terminal matches a string as the model writes it: bare, or `escaped` as between JSON's quotes. Callers' patterns never
reach Python's `re`, in which one can take exponential time.
"""

import functools
import json
import re
from collections.abc import Iterator

import llguidance

Ranges = list[tuple[int, int]]  # of code points, with both ends

_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
_DATE = rf"\d{{4}}-({_DAYS})"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK_SPAN = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_HOST = r"{0}(\.{0})*".format("[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?")
_IPV4 = r"{0}(\.{0}){{3}}".format(r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)")
_HEX = "[0-9A-Fa-f]"


def _ipv6_groups(most: int) -> str:
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


# Any other format is an annotation.
FORMATS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "duration": rf"P(\d+W|{_CLOCK_SPAN}|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_CLOCK_SPAN})?)",
        "email": r"{0}(\.{0})*@".format(r"[\w!#$%&'*+/=?^`{|}~-]+") + _HOST,
        "hostname": _HOST,
        "ipv4": _IPV4,
        "ipv6": "|".join(
            [
                f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}",
                f"::([Ff]{{4}}:)?{_IPV4}",
                *(f"{_ipv6_groups(before)}::{_ipv6_groups(7 - before)}" for before in range(8)),
            ]
        ),
        "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})*",
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    }.items()
}

# Any bytes at all, as the complement of the empty set. When a negated terminal ends in this form, llguidance sees at
# once that it can no longer match. With `.*` it would first count through any limit on the length.
ANY_BYTES = r"(~/[^\s\S]/)"

_MOST_CHARACTERS, _LAST_CHARACTER = 4096, 0x10FFFF
_ESCAPE = r"\\(?:[pPu]\{\w+(?:=\w+)?\}|u[0-9A-Fa-f]{4}|x[0-9A-Fa-f]{2}|.)"
_COUNT = re.compile(r"([*+?]|\{\d+(?:,\d*)?\})\??")
_PIECE = re.compile(rf"\((?:\?(?:P?<\w+>|.))?|{_COUNT.pattern}|\[(?:\\.|[^\]\\])*\]|{_ESCAPE}|.", re.DOTALL)
_CLASS_ITEM = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\Z", r"\z")
_SHORTHANDS: dict[str, Ranges] = {
    "d": [(48, 57)],
    "w": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "s": [(9, 13), (32, 32), (0xA0, 0xA0), (0x2000, 0x200A), (0x2028, 0x2029), (0x3000, 0x3000)],
}
_CONTROLS = {"0": 0, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_JSON_ESCAPES = {code: re.escape(json.dumps(chr(code))[1:-1]) for code in (*range(32), *b'"\\')}
_NEEDS_NO_ESCAPE = r'[^"\\\x00-\x1f]'
_ANY_ESCAPE = r'\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f])'  # Each character has one spelling, so `~` is exact.
_PROBE = b'"a</b> 1..A@'
_PROBING = llguidance.LLParserLimits(initial_lexer_fuel=400_000, step_lexer_fuel=100_000)


class Unsupported(Exception):
    """The pattern has a back-reference, a word boundary, a flag, or a lookaround that is not at its start."""


def any_text(escaped: bool, least: int = 0, most: int | None = None) -> str:
    count = "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else most}}}"
    return f"/{_any_character(escaped)}{count}/"


def terminal(pattern: str, escaped: bool) -> str:
    """The terminal for the strings in which `pattern` finds a match."""
    if len(pattern) > _MOST_CHARACTERS:
        raise Unsupported
    pieces = [found[0] for found in _PIECE.finditer(pattern)]
    return _either([_branch(branch, escaped) for branch in _branches(pieces)])


def is_supported(pattern: str) -> bool:
    return _pattern_matcher(pattern) is not None


def matches(pattern: str, text: str) -> bool:
    """`pattern` must be supported."""
    start = _pattern_matcher(pattern)
    assert start is not None
    matcher, spelling = start.deep_copy(), list(json.dumps(text, ensure_ascii=False).encode(errors="replace"))
    return matcher.try_consume_tokens(spelling) == len(spelling) and matcher.is_accepting()


def matches_nothing(expression: str) -> bool:
    """Whether a terminal is known to be empty. A model that a grammar led there would have no token to choose."""
    matcher = _matcher(expression)
    return not matcher.is_error() and not matcher.validate_tokens([ord('"')])


@functools.lru_cache(256)
def is_tractable(expression: str) -> bool:
    """Whether llguidance follows a terminal with little work.

    At each byte it proves that some match is still possible. Where several conditions meet a long count, that takes
    more than it is allowed, and the answer would fail halfway. So this tries a few bytes, with a small part of that.
    """
    matcher = _matcher(expression, _PROBING)
    for byte in _PROBE:
        allowed = matcher.compute_logit_bias()
        choices = [choice for choice in (byte, *range(0x23, 0x7F), *range(0xF5)) if allowed[choice]]
        if matcher.is_stopped() or not choices:
            break
        matcher.consume_token(choices[0])
    return not matcher.is_error()


@functools.lru_cache(256)
def _pattern_matcher(pattern: str) -> llguidance.LLMatcher | None:
    try:
        matcher = _matcher(terminal(pattern, escaped=True))
    except Unsupported:
        return None
    return None if matcher.is_error() else matcher


def _matcher(expression: str, limits: llguidance.LLParserLimits | None = None) -> llguidance.LLMatcher:
    lark = f'start: TEXT\nTEXT: "\\"" ({expression}) "\\""'
    return llguidance.LLMatcher(_bytes(), lark, log_level=0, limits=limits)


@functools.cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")


def _branches(pieces: list[str]) -> Iterator[list[str]]:
    """Splits at each `|` that is in no group."""
    start = 0
    for index, depth in enumerate(_depths(pieces)):
        if pieces[index] == "|" and not depth:
            yield pieces[start:index]
            start = index + 1
    yield pieces[start:]


def _depths(pieces: list[str]) -> list[int]:
    """How many groups are open after each piece."""
    depths, depth = [], 0
    for piece in pieces:
        depth += piece.startswith("(") - (piece == ")")
        depths.append(depth)
    if depth or min(depths, default=0) < 0:
        raise Unsupported
    return depths


def _branch(pieces: list[str], escaped: bool) -> str:
    """Lookaheads right after `^` are further patterns that the string must match, or must not."""
    if not pieces or pieces[0] not in _STARTS:
        return f"({any_text(escaped)} {_regex(pieces, escaped)})"
    depths, conditions, start = _depths(pieces), [], 1
    while start < len(pieces) and pieces[start] in ("(?=", "(?!"):
        end = depths.index(0, start)
        ahead = _either([_regex(branch, escaped, ANY_BYTES) for branch in _branches(pieces[start + 1 : end])])
        conditions.append(ahead if pieces[start] == "(?=" else f"~{ahead}")
        start = end + 1
    return " & ".join([_regex(pieces[start:], escaped), *conditions])


def _regex(pieces: list[str], escaped: bool, rest: str | None = None) -> str:
    """It matches from the start. Without `$`, any text may follow, or `rest` if that is given."""
    to_end = bool(pieces) and pieces[-1] in _ENDS
    body = "".join(_translated(piece, escaped) for piece in (pieces[:-1] if to_end else pieces))
    return f"/(?:{body})/" if to_end else f"(/(?:{body})/ {rest or any_text(escaped)})"


def _translated(piece: str, escaped: bool) -> str:
    if piece in ("|", ")"):
        return piece
    if piece in ("(", "(?:") or (piece.startswith("(?") and piece.endswith(">") and piece != "(?>"):
        return "(?:"
    if count := _COUNT.fullmatch(piece):
        return count[1]  # A lazy count matches the same strings.
    if piece.startswith("(") or piece in ("[", *_STARTS, *_ENDS):
        raise Unsupported
    if piece == ".":
        return _one_of([r"\n", r"\r"], True, escaped)
    if not piece.startswith("["):
        return _one_of([piece], False, escaped)
    is_negated = piece.startswith("[^")
    return _one_of([found[0] for found in _CLASS_ITEM.finditer(piece[1 + is_negated : -1])], is_negated, escaped)


def _one_of(items: list[str], is_negated: bool, escaped: bool) -> str:
    """The regular expression for one character of a class."""
    categories = [item for item in items if item.startswith((r"\p{", r"\P{"))]
    ranges = [span for item in items if item not in categories for span in _ranges(item)]
    spans = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges) + "".join(categories)
    if not spans and is_negated:
        return _any_character(escaped)
    bare = f"[{'^' * is_negated}{spans}]"
    if not escaped:
        return bare
    codes = () if categories and is_negated else _JSON_ESCAPES  # The category may have any of them.
    escapes = [_JSON_ESCAPES[code] for code in codes if any(low <= code <= high for low, high in ranges) != is_negated]
    return f"(?:{'|'.join([f'[{bare}&&{_NEEDS_NO_ESCAPE}]', *escapes])})" if escapes or categories else bare


def _ranges(item: str) -> Ranges:
    found = _CLASS_ITEM.fullmatch(item)
    assert found is not None
    first = _characters(found[1])
    if found[2] is None:
        return first
    last = _characters(found[2])
    if len(first) == len(last) == 1 and first[0][0] == first[0][1] and last[0][0] == last[0][1]:
        return [(first[0][0], last[0][0])]
    return [*first, (ord("-"), ord("-")), *last]  # as in `[\w-.]`


def _characters(spelling: str) -> Ranges:
    sign = spelling.removeprefix("\\")
    if sign == spelling or not sign[:1].isalnum():
        code = ord(spelling[-1])
    elif sign in _SHORTHANDS:
        return _SHORTHANDS[sign]
    elif sign.lower() in _SHORTHANDS:
        ends = [-1, *(end for span in _SHORTHANDS[sign.lower()] for end in span), _LAST_CHARACTER + 1]
        return [(before + 1, after - 1) for before, after in zip(ends[::2], ends[1::2], strict=True)]
    elif sign in _CONTROLS:
        code = _CONTROLS[sign]
    elif found := re.fullmatch(r"[ux]\{?([0-9A-Fa-f]{2,6})\}?", sign):
        code = int(found[1], 16)
    else:
        raise Unsupported
    return [(code, code)]


def _any_character(escaped: bool) -> str:
    return f"(?:{_NEEDS_NO_ESCAPE}|{_ANY_ESCAPE})" if escaped else "(?s:.)"


def _either(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"
