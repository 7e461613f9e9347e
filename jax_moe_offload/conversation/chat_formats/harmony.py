"""gpt-oss's format. A turn is several messages, and each one's header names its channel and may name a tool."""

import json
import re

from jax_moe_offload.conversation.chat_formats.base import Format, Function, Message
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.json_calls import read_arguments
from jax_moe_offload.conversation.chat_formats.scanner import NAME, Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Channel, Expected, Turn

START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN = (
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")
)
_BODY_ENDS = END, CALL, RETURN, START, CHANNEL
_RECIPIENT = re.compile(rf"(?<!\S)to=({NAME.pattern})")
_HEADER_WORDS = re.compile(r"\s*(?:(?:assistant|analysis|commentary|final|json|to=\S*)(?:\s+|$))*")


class Harmony(Format):
    stop_markers = (CALL, RETURN)
    text_is_content = True

    @property
    def has_tools(self) -> bool:
        return True

    @property
    def all_markers(self) -> tuple[str, ...]:
        return START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN

    def read(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        while not scanner.exhausted:
            header, has_body = yield from _read_header(scanner)
            recipient = found[1] if (found := _RECIPIENT.search(header)) else "assistant"
            name = recipient.removeprefix("functions.")
            is_reasoning = "analysis" in header.split() or (has_body and recipient != "assistant")
            channel = turn.reasoning if is_reasoning else turn.content
            if not has_body:
                if not turn.cut_short:  # The model wrote its text without ending the header.
                    _write_message(channel, _HEADER_WORDS.sub("", header, count=1))
            elif turn.takes_calls and (name != recipient or name in turn.expected.tools):
                yield from _read_call(scanner, turn, name)
            else:
                channel.write("\n\n" if channel.text else "")
                yield from scanner.until(_BODY_ENDS, channel.write)
                channel.flush()

    def grammar(self, grammar: Grammar, expected: Expected) -> str:
        options = [self.call_grammar(grammar, function) for function in expected.tools.values()]
        if expected.json_schema is not None and not expected.required:
            options.append(f"{_header_grammar(grammar, (CHANNEL, 'final'))} {grammar.json(expected.json_schema)}")
        channels = ["analysis"]  # of the messages that may come before the last
        if expected.allows_any_content:
            options.append(f"{grammar.literal(CHANNEL, 'final', MESSAGE)} {grammar.text_without(_BODY_ENDS)}")
            channels.append("commentary")
        rest = f"{grammar.text_until(END)} {grammar.literal(START, 'assistant')}"
        earlier = [f"({grammar.literal(CHANNEL, channel, MESSAGE)} {rest})?" for channel in channels]
        return " ".join([*earlier, grammar.either(options)])

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        """The model puts the recipient after the channel, and the template puts it before."""
        recipient = f" to=functions.{function['name']}"
        orders = (CHANNEL, "commentary", recipient), (recipient, CHANNEL, "commentary")
        return f"{_header_grammar(grammar, *orders)} {grammar.arguments(function)}"

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """The template shows one call of a message, and takes the next tool message for its result."""
        adapted: list[Message] = []
        waiting: list[Message] = []  # a message for each call whose result has not come
        for message in messages:
            if message["role"] == "tool":
                adapted += [waiting.pop(0), message] if waiting else [message]
                continue
            adapted += waiting
            waiting = [{"role": "assistant", "tool_calls": [call]} for call in message.get("tool_calls", ())]
            if not waiting:
                adapted.append(message)
            elif thinking := "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"]))):
                waiting[0]["thinking"] = thinking
        return adapted + waiting

    def write_unfinished(self, prompt: str, reasoning: str, content: str) -> str:
        bodies = {"analysis": reasoning, "final": content}
        return f"{END}{START}assistant".join(f"{CHANNEL}{name}{MESSAGE}{body}" for name, body in bodies.items() if body)

    def adapt_function(self, function: Function) -> Function:
        """The template joins some defaults to a string, which fails for a number or null."""
        properties = function["parameters"].get("properties")
        for schema in properties.values() if isinstance(properties, dict) else ():
            is_choice = isinstance(schema, dict) and {"enum", "oneOf"} & schema.keys()
            if is_choice and not isinstance(schema.get("default", ""), str):
                schema["default"] = json.dumps(schema["default"])
        return function


def _read_header(scanner: Scanner) -> Reading[tuple[str, bool]]:
    """Its words, in whatever order and however often they come, and whether a body follows."""
    pieces: list[str] = []
    while True:
        marker = yield from scanner.until((START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN), pieces.append)
        if marker not in (START, CHANNEL, CONSTRAIN):
            return "".join(pieces), marker == MESSAGE
        pieces.append(" ")


def _read_call(scanner: Scanner, turn: Turn, name: str) -> Reading[None]:
    scanner.taken()
    try:
        turn.start_call(name)
        yield from read_arguments(scanner, turn)
        yield from scanner.until(_BODY_ENDS, len)
    except Malformed:
        pieces = [scanner.taken()]
        yield from scanner.until(_BODY_ENDS, pieces.append)
        if not turn.cut_short:
            _write_message(turn.content, "".join(pieces))


def _write_message(channel: Channel, text: str) -> None:
    if text.strip():
        channel.write("\n\n" + text if channel.text else text)
        channel.flush()


def _header_grammar(grammar: Grammar, *starts: tuple[str, ...]) -> str:
    """Of a message whose body is JSON."""
    types = (" ", CONSTRAIN, "json"), (" json",), ()
    return grammar.either(grammar.literal(*start, *kind, MESSAGE) for start in starts for kind in types)
