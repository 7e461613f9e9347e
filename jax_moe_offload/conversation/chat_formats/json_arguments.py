"""Reads a call's arguments where they are one object: in JSON, or in Gemma 4's notation."""

import re

from jax_moe_offload.conversation.chat_formats.arguments import ArgumentWriter
from jax_moe_offload.conversation.chat_formats.base import ChatFormat
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner, read_whole
from jax_moe_offload.conversation.chat_formats.turn import parse_json
from jax_moe_offload.conversation.chat_formats.values import Ending, ValueReader

_BLANKS = re.compile(r"[ \t\r]*")


def read_arguments(
    scanner: Scanner,
    call: ArgumentWriter,
    chat_format: ChatFormat,
    enclosing: str = "",
    raw_quote: str | None = None,
    followers: tuple[str, ...] = (),
) -> Reading[None]:
    """Reads the arguments and ends the call. `enclosing` is the bracket that closes whatever holds them.

    `followers` may come right behind them, where a format has no closer.
    """
    reader = ValueReader(scanner, raw_quote)

    def ending() -> Reading[bool]:
        """Whether the call ends here, inside a string whose closing quote is missing.

        A string may spell a call's closers, so the answer must end after them. In Gemma's notation, another call may
        follow instead.
        """
        for bracket in ("}", *enclosing):
            yield from scanner.expect(bracket)
        yield from scanner.expect(*chat_format.closers)
        yield from scanner.next_of(*chat_format.closers)
        return (yield from scanner.ends_or_sees(*(chat_format.openers if raw_quote else ())))

    if not (yield from scanner.next_of("{")):
        is_empty = yield from scanner.ends_or_sees(*chat_format.closers)
        return read_stored_arguments("null" if is_empty and call.has_required else (yield from reader.whole()), call)
    yield from _read_members(scanner, reader, call, ending)
    needs_tag = bool(raw_quote) and (reader.may_have_run_on or call.lacks_quotes)
    if not (yield from scanner.ahead(_sees_end(scanner, chat_format, needs_tag, followers))):
        raise Malformed
    if call.lacks_quotes and (yield from scanner.ahead(scanner.next_of("]"))):
        raise Malformed  # A second repair would be needed, so the brace is more likely part of that string.
    call.end_call()


def read_stored_arguments(text: str, call: ArgumentWriter) -> None:
    """Ends the call with arguments that are already whole. They may be null for none, or JSON inside a string."""

    def read(scanner: Scanner) -> Reading[None]:
        if not (yield from scanner.next_of("null")):
            yield from scanner.expect("{")
            yield from _read_members(scanner, ValueReader(scanner), call)
        if not (yield from scanner.ends_or_sees()):
            raise Malformed

    read_whole(parse_json(text) if text.startswith('"') else text, read)
    call.end_call()


def _read_members(
    scanner: Scanner, reader: ValueReader, call: ArgumentWriter, ending: Ending | None = None
) -> Reading[None]:
    def read_member(is_first: bool) -> Reading[None]:
        call.start_value(key := (yield from reader.key()))
        reader.is_between_values |= call.declares(key)
        if not (yield from scanner.ahead(scanner.next_of(",", "}"))):
            yield from reader.value(call.write, 1, ending)
        call.end_value()

    return reader.entries("}", read_member)


def _sees_end(scanner: Scanner, chat_format: ChatFormat, needs_tag: bool, followers: tuple[str, ...]) -> Reading[bool]:
    """Whether the call ends after this brace. Other text there means that it was in a string that lacks a quote."""
    if needs_tag:
        return (yield from scanner.ends_or_sees(*chat_format.openers, *chat_format.closers))
    yield from scanner.run(_BLANKS)
    signs = "\n", "}", "]", ",", *chat_format.openers, *chat_format.continuers, *chat_format.closers
    return bool((yield from scanner.sees(*signs, *followers))) or scanner.exhausted
