"""Writes, parses and constrains answers in a format, with no model."""

import functools
import itertools
import json
import re
import tempfile
from pathlib import Path

import numpy as np

from jax_moe_offload.conversation.chat_formats.turn import Expected
from jax_moe_offload.conversation.enforcement import answer_grammar
from jax_moe_offload.conversation.messages import checked_messages, checked_tools
from jax_moe_offload.conversation.prompter import Prompter
from jax_moe_offload.conversation.reply import ReplyParser
from jax_moe_offload.engine.constraint import GrammarCompiler
from jax_moe_offload.engine.text import MarkingDetokenizer
from jax_moe_offload.generation import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart
from support.chat_templates import assistant, tool, user, write_family

TOOLS = [
    tool("get", ["text"], text={"type": "string"}, count={"type": "integer"}, on={"type": "boolean"}),
    tool("get_all", data={"type": "object"}, items={"type": ["array", "null"]}),
]
FUNCTIONS = checked_tools(TOOLS)
VOCABULARY, STOP_ID = 272, 271


@functools.cache
def prompter_of(family, with_tokens=True):
    with tempfile.TemporaryDirectory() as folder:
        return Prompter(write_family(Path(folder), family, with_tokens), 2**16)


def function(parameters, name="put", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def render(prompter, messages, tools=TOOLS):
    return prompter.render(prompter.adapt(checked_messages(messages), list(checked_tools(tools).values()), {}))


@functools.cache
def _question(prompter):
    return render(prompter, [user("?")]).text


def written(prompter, turn):
    """What the template renders for the assistant's turn, beyond the prompt that asks for it."""
    prompt, whole = _question(prompter), render(prompter, [user("?"), turn]).text
    assert whole.startswith(prompt)
    end = next(end for end in ("<|eot|>", "<|content_model_end_sampling|>", "<|start|>") if end in whole)
    return whole[len(prompt) : whole.rindex(end)]


def as_model_writes(prompter, content="", reasoning="", calls=()):
    """Templates add these afterwards: Mixtral's a call's id, and gpt-oss's a token in place of the stop token."""
    answer = written(prompter, assistant(content, reasoning, calls))
    return re.sub(r', "id": "\w{9}"|<\|(end|call)\|>$', "", answer)


def expecting(prompter, **fields):
    return Expected(_question(prompter), **{"tools": FUNCTIONS} | fields)


def run_parser(prompter, answer, sizes=(1,), stopped=True, **fields):
    """Feeds a text or ids in pieces of `sizes` characters, and checks the events against the turn."""
    ids = prompter.encoder.encode(answer) if isinstance(answer, str) else answer
    expected = expecting(prompter, **fields)
    marks = prompter.marks.with_stops(prompter.tokenizer, expected.stops)
    detokenizer = MarkingDetokenizer(prompter.tokenizer, marks.by_id)
    text = "".join(map(detokenizer.add, ids)) + detokenizer.held_text()
    parser, events, start = ReplyParser(prompter.format, marks, expected), [], 0
    for size in itertools.cycle(sizes):
        events += parser.feed(text[start : start + size])[1]
        if (start := start + size) >= len(text):
            break
    events += parser.feed("", stopped)[1]

    turn = parser.turn
    assert "".join(e.text for e in events if isinstance(e, ContentDelta)) == turn.content.text
    assert "".join(e.text for e in events if isinstance(e, ReasoningDelta)) == turn.reasoning.text
    starts = [event for event in events if isinstance(event, ToolCallStart)]
    streamed = ["".join(e.text for e in events if isinstance(e, ArgumentsDelta) and e.index == s.index) for s in starts]
    whole = [(start.id, start.name, text) for start, text in zip(starts, streamed, strict=True) if _is_object(text)]
    assert whole == [(call.id, call.name, call.arguments) for call in turn.calls]
    return parser


def parse(prompter, answer, sizes=(1,), stopped=True, **fields):
    """The content, the reasoning and the calls."""
    turn = run_parser(prompter, answer, sizes, stopped, **fields).turn
    return turn.content.text, turn.reasoning.text, [(call.name, json.loads(call.arguments)) for call in turn.calls]


def _is_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


@functools.cache
def _compiler(prompter):
    return GrammarCompiler(prompter.tokenizer, VOCABULARY)


class Held:
    """The grammar and the parser of one request."""

    def __init__(self, prompter, tools, **fields):
        self.prompter, self._fields = prompter, {"tools": checked_tools(tools), **fields}
        expected = expecting(prompter, **self._fields)
        assert expected.constrained
        grammar = answer_grammar(prompter.format, prompter.marks.token_ids, expected)
        self._start = _compiler(prompter).compile(*grammar, [STOP_ID])

    def follow(self, answer):
        """Raises unless the grammar allows this whole answer. Returns what it parses to."""
        constraint, ids = self._start.fork(), self.prompter.encoder.encode(answer)
        for token in [*ids, STOP_ID]:
            constraint.accept(token)
        return parse(self.prompter, ids, (999,), **self._fields)

    def call(self, arguments, name="put"):
        """The arguments that the client gets when the model writes these."""
        ((found_name, found),) = self.follow(as_model_writes(self.prompter, calls=[(name, arguments)]))[2]
        assert found_name == name
        return found

    def walk(self, generator, opening=(), most=None):
        """What an answer of random tokens parses to, or None if it is longer than `most`."""
        constraint, ids = self._start.fork(), []
        while not constraint.complete and STOP_ID not in ids[-1:]:
            if len(ids) == most:
                return None
            allowed = np.flatnonzero(np.unpackbits(constraint.mask(), bitorder="little"))
            ids.append(opening[len(ids)] if len(ids) < len(opening) else int(generator.choice(allowed)))
            constraint.accept(ids[-1])
        return parse(self.prompter, ids, **self._fields)
