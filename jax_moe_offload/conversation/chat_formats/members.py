"""The grammar of an object's members, which may come in any order.

It uses llguidance's parametric rules, which carry 64 bits: one for each key that has been written, and if need be a
counter in the highest. An optional key that gets no bit may come twice, which leaves the object valid.

Keys that the schema does not name must wait for the required ones. The model is not shown the schema, so it could
otherwise write "City" for "city" and then, unable to close the object, invent keys until its context is full.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_moe_offload.conversation.chat_formats.grammar import Grammar, Unenforceable
from jax_moe_offload.conversation.schema.model import Option

_BITS, _COUNTER_BITS = 64, 11
_COUNTER = f"[{_BITS - _COUNTER_BITS}:{_BITS}]"


class Early(NamedTuple):
    """A second way to write the member `key`, which is allowed until one of the keys in `before` has been written."""

    key: str
    expression: str
    before: Collection[str]


class Members:
    """Writes the rules for one object.

    The counter has one of two uses. With `minProperties` or `maxProperties`, it counts the members that are not
    required. With more required keys than bits, it says which of the last ones is next.
    """

    def __init__(
        self,
        grammar: Grammar,
        option: Option,
        declared: Mapping[str, str],
        others: Sequence[str],
        comma: str = "",
        early: Sequence[Early] = (),
    ) -> None:
        """`declared` has the expression for each property with its value, and `others` those for any further keys."""
        required = [member for key, member in declared.items() if key in option.required]
        optional = [member for key, member in declared.items() if key not in option.required]
        least, most = max(option.least - len(required), 0), None if option.most is None else option.most - len(required)
        if most == 0:
            optional, others = [], []
        if most is not None and not others and most >= len(optional):
            most = None
        self._grammar, self._comma, self._least, self._most = grammar, comma, least, most
        self._is_counted = most is not None or least > (0 if required else 1)
        bits = _BITS - _COUNTER_BITS if self._is_counted or len(required) > _BITS else _BITS
        if self._is_counted and (len(required) > bits or max(least, most or 0) >= 2**_COUNTER_BITS):
            raise Unenforceable("minProperties or maxProperties is for too many keys")
        self._required, self._in_order = required[:bits], required[bits:]
        self._optional = optional[: bits - len(self._required)]
        self._early = early
        bit_of = {member: bit for bit, member in enumerate([*self._required, *self._optional])}
        self._bits = {key: bit_of[member] for key, member in declared.items() if member in bit_of}
        free = [*optional[len(self._optional) :], *([] if required else others)]
        self._free = grammar.either(free) if free else ""  # any member that has no bit and need not wait
        self._waiting = grammar.either(others) if required and others else ""  # any member that must
        # A loop, since the parser's work for each turn of a right recursion grows with the turns so far.
        self._more = grammar.either([f"({comma} {self._free})*"]) if free and not self._is_counted else ""

    def expression(self) -> str:
        has_state = self._required or self._optional or (self._free and self._is_counted)
        starts = [f"{self._rule(self._next)}::0x0"] if has_state else []
        if self._more:
            starts.append(f"{self._free} {self._more} {f'{self._rule(self._rest)}::0x0' if has_state else ''}")
        return self._grammar.either(starts if self._required or self._least else [*starts, ""])

    def _rule(self, alternatives: Callable[[], Iterator[str]]) -> str:
        return self._grammar.deferred(alternatives, lambda: " | ".join(alternatives()), parametric=True)

    def _next(self) -> Iterator[str]:
        """A member that changes the state, and all that follows it."""
        rest, more = self._rule(self._rest), self._more
        for bit, member in enumerate(self._required):
            yield from self._once(member, bit)
        for index, member in enumerate(self._in_order):
            yield _when(f"{member} {more} {rest}::incr({_COUNTER})", [f"eq({_COUNTER}, {index})"])
        if not self._is_counted:
            yield from self._next_optional()
            return
        # A reference can change the state in only one way, so the count goes up before the member's bit is set.
        # The condition is always there, as llguidance folds a rule without one into its caller and loses the change.
        has_room = self._has_room or [f"ge({_COUNTER}, 0)"]
        if self._optional:
            yield _when(f"{self._rule(self._next_optional)}::incr({_COUNTER})", has_room)
        if self._free:
            yield _when(f"{self._free} {rest}::incr({_COUNTER})", has_room)
        if self._waiting:
            yield _when(f"{self._waiting} {rest}::incr({_COUNTER})", has_room + self._has_required)

    def _next_optional(self) -> Iterator[str]:
        for bit, member in enumerate(self._optional, len(self._required)):
            yield from self._once(member, bit)

    def _once(self, member: str, bit: int) -> Iterator[str]:
        rest = f"{self._more} {self._rule(self._rest)}::set_bit({bit})"
        yield _when(f"{member} {rest}", [f"bit_clear({bit})"])
        for early in self._early:
            if self._bits.get(early.key) == bit:
                unwritten = [bit, *(self._bits[key] for key in early.before if key in self._bits)]
                yield _when(f"{early.expression} {rest}", [f"bit_clear({one})" for one in unwritten])

    def _rest(self) -> Iterator[str]:
        """All that may follow a member."""
        yield from self._end_or_next()
        if self._waiting and not self._is_counted:
            any_member = self._grammar.either(filter(None, [self._waiting, self._free]))
            run = self._grammar.either([f"{self._comma} {self._waiting} ({self._comma} {any_member})*"])
            yield _when(f"{run} {self._rule(self._end_or_next)}::_", self._has_required)

    def _end_or_next(self) -> Iterator[str]:
        """The end, or a comma if some member can follow it."""
        due = self._has_required
        enough = [f"ge({_COUNTER}, {self._least})"] if self._is_counted else []
        yield _when('""', due + enough)

        lacks = [f"not({_joined('and', due)})"] if due else []
        if (self._free or self._waiting) and self._is_counted:
            lacks += self._has_room or ["true"]
        elif self._optional:
            unused = f"not(is_ones([{len(self._required)}:{len(self._required) + len(self._optional)}]))"
            lacks.append(_joined("and", [unused, *self._has_room]))
        yield _when(f"{self._comma} {self._rule(self._next)}::_", [_joined("or", lacks)])

    @property
    def _has_required(self) -> list[str]:
        conditions = [f"is_ones([0:{len(self._required)}])"] if self._required else []
        return conditions + ([f"ge({_COUNTER}, {len(self._in_order)})"] if self._in_order else [])

    @property
    def _has_room(self) -> list[str]:
        return [] if self._most is None else [f"lt({_COUNTER}, {self._most})"]


def _when(expression: str, conditions: Sequence[str]) -> str:
    return f"{expression} %if {_joined('and', conditions)}" if conditions else expression


def _joined(operator: str, conditions: Sequence[str]) -> str:
    first, *others = conditions
    return f"{operator}({first}, {_joined(operator, others)})" if others else first
