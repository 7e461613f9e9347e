"""gpt-oss's format. A turn is several messages, and each one's header names its channel and may name a tool."""

import functools
import json
import re

from jax_moe_offload.conversation.chat_formats.arguments import ArgumentWriter
from jax_moe_offload.conversation.chat_formats.base import Function, Message
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.json_arguments import read_arguments
from jax_moe_offload.conversation.chat_formats.multi_message import MultiMessageFormat
from jax_moe_offload.conversation.chat_formats.scanner import NAME, Reading, Scanner, read_whole
from jax_moe_offload.conversation.chat_formats.turn import Expected, ToolCall, Turn
from jax_moe_offload.conversation.chat_formats.value_grammar import JsonGrammar
from jax_moe_offload.conversation.schema.inlining import inlined
from jax_moe_offload.conversation.schema.model import Schema

START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN = (
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")
)
_RECIPIENT = re.compile(rf"(?:^|\s|commentary|analysis)(?:to=|(?=functions\.))({NAME.pattern})")
_JOINED_WORDS = re.compile("(?:commentary|analysis)?(?:json)?$")  # behind a name, where a marker is missing
_HEADER_WORDS = re.compile(r"\s*(?:(?:assistant|analysis|commentary|final|json|to=\S*)(?:\s+|$))*")


class Harmony(MultiMessageFormat):
    markers = START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN
    closers = body_ends = END, CALL, RETURN, START, CHANNEL
    stop_markers = (CALL, RETURN)

    def read(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        tentative: list[ToolCall] = []  # made in the analysis channel, with no message after them
        tentative_text = ""
        while not scanner.exhausted:
            header, has_body = yield from _read_header(scanner)
            if not (has_body or (text := _HEADER_WORDS.sub("", header, count=1)).strip()):
                continue
            _write_as_reasoning(turn, tentative_text)
            tentative, tentative_text, place = [], "", scanner.place
            recipient = found[1] if (found := _RECIPIENT.search(header)) else "assistant"
            name, is_analysis = _tool_name(recipient, turn.expected), "analysis" in header.split()
            if not has_body:  # The model wrote its text without ending the header.
                if not scanner.cut_short or not scanner.exhausted:
                    read_whole(text, functools.partial(self.read_body, turn=turn, is_reasoning=is_analysis))
            elif not (name and turn.takes_calls):
                yield from self.read_body(scanner, turn, is_analysis or recipient != "assistant")
            else:
                own = Turn(turn.expected, is_guess=True) if is_analysis else turn
                call = self.read_call_body(scanner, self._read_arguments(scanner, own, name))
                if not (yield from scanner.attempt(call)):
                    yield from self.read_body(scanner, turn, is_analysis)
                elif is_analysis:
                    tentative, tentative_text = own.calls, scanner.since(place)
        if scanner.cut_short:
            _write_as_reasoning(turn, tentative_text)
        else:
            turn.add_calls(tentative)

    def _read_arguments(self, scanner: Scanner, turn: Turn, name: str) -> Reading[None]:
        yield from read_arguments(scanner, ArgumentWriter(turn, name, bare=False), self)

    def grammar(self, grammar: Grammar, expected: Expected, content: Schema | None) -> str:
        options = [self.call_grammar(grammar, name, expected.schema_of(name)) for name in expected.tools]
        if content is not None:
            options.append(f"{_header_grammar(grammar, (CHANNEL, 'final'))} {JsonGrammar(grammar).value(content)}")
        channels = ["analysis"]  # of the messages that may come before the last
        if expected.allows_any_content:
            text = grammar.literal(grammar.text_without(self.body_ends))
            options.append(f"{grammar.literal(CHANNEL, 'final', MESSAGE)} {text}")
            channels.append("commentary")
        rest = f"{grammar.text_until(END)} {grammar.literal(START, 'assistant')}"
        earlier = [f"({grammar.literal(CHANNEL, channel, MESSAGE)} {rest})?" for channel in channels]
        return " ".join([*earlier, grammar.either(options)])

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        """The model puts the recipient after the channel, and the template puts it before."""
        recipient = f" to=functions.{name}"
        orders = (CHANNEL, "commentary", recipient), (recipient, CHANNEL, "commentary")
        return f"{_header_grammar(grammar, *orders)} {JsonGrammar(grammar).value(arguments)}"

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
        """The template knows only `oneOf` for a union. It joins some defaults to a string, which fails for a number."""
        parameters = inlined(function["parameters"], lambda options: {"oneOf": options})
        properties = parameters.get("properties")
        for schema in properties.values() if isinstance(properties, dict) else ():
            is_choice = isinstance(schema, dict) and {"enum", "oneOf"} & schema.keys()
            if is_choice and not isinstance(schema.get("default", ""), str):
                schema["default"] = json.dumps(schema["default"])
        return {**function, "parameters": parameters}


def _read_header(scanner: Scanner) -> Reading[tuple[str, bool]]:
    """Returns a message's header, whose words may come in any order or repeat, and whether a body follows."""
    pieces: list[str] = []
    signs: tuple[str, ...] = (*Harmony.markers, "{")
    while sign := (yield from scanner.up_to(signs, pieces.append)):
        if sign == "{":  # After a recipient, the arguments have begun without their marker.
            if _RECIPIENT.search(header := "".join(pieces)) and _HEADER_WORDS.fullmatch(header):
                return header, True
            signs = signs[:-1]
        elif (yield from scanner.accept(sign)) in (START, CHANNEL, CONSTRAIN):
            pieces.append(" ")
        else:
            break
    return "".join(pieces), sign == MESSAGE


def _tool_name(recipient: str, expected: Expected) -> str | None:
    """The tool that a message is addressed to. None for the user, and for built-in tools such as `python`."""
    name = recipient.removeprefix("functions.")
    for meant in (name, _JOINED_WORDS.sub("", name, count=1)):
        if meant in expected.tools and recipient != "assistant":
            return meant
    return None if name == recipient else name


def _write_as_reasoning(turn: Turn, text: str) -> None:
    turn.reasoning.write("\n\n" + text if text and turn.reasoning.text else text)


def _header_grammar(grammar: Grammar, *starts: tuple[str, ...]) -> str:
    """The grammar of the header of a message whose body is JSON."""
    types = (" ", CONSTRAIN, "json"), (" json",), ()
    return grammar.either(grammar.literal(*start, *kind, MESSAGE) for start in starts for kind in types)
