"""Jinja's sandbox, with limits on a template's time and on the size of what it builds.

Python cannot interrupt one long operation, so those that can multiply a size are judged before they run.
"""

import contextlib
import contextvars
import functools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from typing import Any

import jinja2.nodes
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor

from jax_moe_offload.cancellation import cancellation_point

SECONDS, SECONDS_PER_CHARACTER = 1.0, 2e-6
# For each message, Gemma 4's template walks over all the others.
_SECONDS_PER_PAIR, _MOST_PAIRS = 2e-5, 2**20
CHARACTERS, CHARACTERS_PER_CHARACTER = 2**20, 8  # `tojson` may write six for one
_MOST_BITS = 4096

_PADDING = ("center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes")
_INDENTING = ("indent", "expandtabs", "tojson")
_LIST_EDITS = ("append", "pop")


class LimitError(Exception):
    pass


class _Limits:
    """The limits on size and time. Both grow with the input, so that a long conversation alone never reaches them."""

    def __init__(self, input_size: int, messages: int) -> None:
        self.characters = CHARACTERS + CHARACTERS_PER_CHARACTER * input_size
        self._seconds = SECONDS + SECONDS_PER_CHARACTER * input_size + _SECONDS_PER_PAIR * min(messages**2, _MOST_PAIRS)
        self._deadline = time.thread_time() + self._seconds  # Not the wall clock, which a busy machine would run out.

    def check(self, characters: float = 0) -> None:
        cancellation_point()
        if characters > self.characters:
            raise LimitError(f"it builds more than {self.characters:,} characters, which is the limit")
        if time.thread_time() > self._deadline:
            raise LimitError(f"it runs for more than {self._seconds:.1f} s, which is the limit")


_limits: contextvars.ContextVar[_Limits] = contextvars.ContextVar("limits")


@contextlib.contextmanager
def limited(inputs: object, messages: int = 0) -> Iterator[None]:
    """A `Sandbox` compiles and renders inside this block."""
    token = _limits.set(_Limits(_size(inputs, 2**28), messages))
    try:
        yield
    finally:
        _limits.reset(token)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]
        self.filters = {name: _guarded(name, function) for name, function in {**self.filters, **filters}.items()}
        self.filters |= {"_sized": _sized, "_timed": _timed, "_edited": _edited}

    def load(self, source: str) -> jinja2.Template:
        return self.from_string(_Guards().visit(self.parse(source)).set_environment(self))

    def concat(self, pieces: Iterable[str]) -> str:
        kept, size, limits = [], 0, _limits.get()
        for piece in pieces:
            size += len(piece)
            limits.check(size)
            kept.append(piece)
        return "".join(kept)

    def call(self, context: jinja2.runtime.Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)  # Jinja wraps `str.format`.
        given = {name: value for name, value in options.items() if name not in ("_loop_vars", "_block_vars")}
        arguments = _checked_call(getattr(function, "__name__", ""), (subject, *arguments), given)[1:]
        return _sized(super().call(context, function, *arguments, **options))

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MOST_BITS:
                raise LimitError(f"it builds a number of more than {_MOST_BITS} bits, which is the limit")
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(count, int) and isinstance(repeated, Sequence):
                _limits.get().check(count * _size(repeated))
        elif operator == "%":
            _checked_call("format", (left, *(right if isinstance(right, tuple) else [right])), {})
        return _sized(super().call_binop(context, operator, left, right))


class _Guards(jinja2.visitor.NodeTransformer):
    """Puts checks where the sandbox has no hook: on loops, on `~` and on literals. Reroutes edits of lists."""

    def generic_visit(self, node: jinja2.nodes.Node, *arguments: Any, **options: Any) -> jinja2.nodes.Node:
        node = super().generic_visit(node, *arguments, **options)
        if isinstance(node, jinja2.nodes.For):
            node.iter = _filtered(node.iter, "_timed")
        match node:
            case jinja2.nodes.Call(node=jinja2.nodes.Getattr(node=jinja2.nodes.Getattr() as target, attr=method)) if (
                method in _LIST_EDITS
            ):
                names = jinja2.nodes.Const(target.attr), jinja2.nodes.Const(method)
                return _filtered(target.node, "_edited", *names, *node.args)
        is_tuple = isinstance(node, jinja2.nodes.Tuple) and node.ctx == "load"
        if is_tuple or isinstance(node, jinja2.nodes.Concat | jinja2.nodes.List | jinja2.nodes.Dict):
            return _filtered(node, "_sized")
        return node


def _filtered(node: jinja2.nodes.Node, name: str, *arguments: jinja2.nodes.Expr) -> jinja2.nodes.Filter:
    return jinja2.nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


def _edited(holder: object, name: str, method: str, *arguments: object) -> object:
    """`namespace.name.append(...)` or `.pop(...)`, with which some of Kimi-K2's templates keep a queue.

    The namespace gets an edited copy. So the caller's lists never change, and no value grows after its size is checked.
    """
    items = getattr(holder, name, None)
    if not (isinstance(holder, jinja2.utils.Namespace) and isinstance(items, list) and method in _LIST_EDITS):
        raise jinja2.sandbox.SecurityError(f"{name}.{method} is unsafe: only a list in a namespace can be edited")
    items = items.copy()
    result = getattr(items, method)(*arguments)
    holder[name] = _sized(items)
    return result


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    limits = _limits.get()
    for item in items:
        limits.check()
        yield item


def _sized(value: Any) -> Any:
    _limits.get().check(_size(value))
    return value


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    start = int(hasattr(function, "jinja_pass_arg"))  # Such a filter is first handed a context.

    @functools.wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments[:start], *_checked_call(name, arguments[start:], options), **options)
        return _timed(result) if isinstance(result, Iterator) else _sized(result)

    return guarded


def _checked_call(name: str, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Any, ...]:
    """Refuses a filter or a method of `arguments[0]` whose result would be too large. Returns the arguments to use."""
    if name == "join":
        arguments = tuple(list(value) if isinstance(value, Iterator) else value for value in arguments)
    subject, *others = *arguments, *options.values()
    width = max((value for value in others if isinstance(value, int)), default=0)
    texts = [value for value in others if isinstance(value, str)]
    size = 0
    if name in _PADDING:
        size = width
    elif name in _INDENTING:
        lines = subject.count("\n") + subject.count("\t") + 1 if isinstance(subject, str) else _size(subject) // 8
        size = max([width, *map(len, texts)]) * (lines + 1)
    elif name == "replace" and len(texts) == 2:
        size = str(subject).count(texts[0]) * len(texts[1])
    elif name == "join":
        size = math.prod(len(value) for value in (subject, *others)[:2] if isinstance(value, Sequence))
    elif name in ("format", "format_map") and isinstance(subject, str):
        size = sum(int(digits[:20]) for digits in re.findall(r"(?:%|\{[^{}:]*:)[^\d\s}]{0,4}(\d+)", subject))
        size += width * bool(re.search(r"%\W?\*|:[^{}]*\{", subject))  # The width is an argument.
    _limits.get().check(size)
    return arguments


def _size(value: object, most: int | None = None) -> int:
    """About the length of `str(value)`. It stops counting past `most`, which by default is the limit."""
    most = most or _limits.get().characters
    size, pending = 0, [value]
    while pending and size <= most:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, dict | list | tuple | MappingView):
            size += 4 * len(item)
            pending.extend((*item, *item.values()) if isinstance(item, dict) else item)  # type: ignore[arg-type]
    return size
