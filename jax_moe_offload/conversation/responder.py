"""Makes the request for a conversation's next turn."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.turn import Expected
from jax_moe_offload.conversation.messages import checked_messages, checked_tools, checked_variables, chosen_tools
from jax_moe_offload.conversation.prompter import Prompter, Rendered
from jax_moe_offload.conversation.reply import ReplyParser, ReplyStream
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.schemas import MOST_SCHEMA_CHARACTERS, checked_schema
from jax_moe_offload.engine.text import AnswerText, MarkingDetokenizer
from jax_moe_offload.streams import Submission

_PROMPT_END = 32  # characters, which is room for a marker and the white space after it


@dataclasses.dataclass(frozen=True)
class Responder:
    prompter: Prompter
    submission: Callable[..., Submission]  # `LLM._submission`
    takes_snapshots: bool

    def sampling(self, options: Mapping[str, Any]) -> Sampling:
        """What is left out, or is None, follows the checkpoint."""
        given = {name: value for name, value in options.items() if value is not None}
        return dataclasses.replace(self.prompter.sampling, **given)

    def prompt_ids(self, messages: object, tools: object, variables: object) -> list[int]:
        arguments = checked_messages(messages), list(checked_tools(tools).values()), checked_variables(variables)
        return self.prompter.render(self.prompter.adapt(*arguments)).ids

    def stream(
        self,
        messages: object,
        tools: object,
        variables: object,
        tool_choice: object,
        parallel_tool_calls: object,
        max_new_tokens: int,
        sampling: Sampling,
    ) -> ReplyStream:
        turns, functions = checked_messages(messages), checked_tools(tools)
        if turns[-1]["role"] == "assistant":
            raise ValueError(
                "messages ends with the assistant's turn, and continuing one (a prefill) is not supported;"
                " end with a user's or a tool's message"
            )
        if not isinstance(parallel_tool_calls, bool):
            raise ValueError(f"parallel_tool_calls={parallel_tool_calls!r:.80} is not valid; give True or False")
        allowed, required = chosen_tools(tool_choice, functions)
        expected = Expected("", allowed, not parallel_tool_calls or isinstance(tool_choice, Mapping), required)
        # Nothing stops a model from calling a tool that it has been shown, so "none" hides them.
        shown = list(functions.values()) if allowed else []
        prompt = self.prompter.render(self.prompter.adapt(turns, shown, checked_variables(variables)))
        return ReplyStream(*self.prepare(prompt, prompt.ids, max_new_tokens, sampling, expected))

    def prepare(
        self, prompt: Rendered, ids: list[int], max_new_tokens: int, sampling: Sampling, expected: Expected
    ) -> tuple[Submission, ReplyParser]:
        prompter, marks, chat_format = self.prompter, self.prompter.marks, self.prompter.format
        expected = dataclasses.replace(
            expected, prompt_end=prompt.text[-_PROMPT_END:], json_schema=sampling.json_schema
        )
        submission = self.submission(
            ids,
            max_new_tokens,
            sampling,
            text=AnswerText(MarkingDetokenizer(prompter.tokenizer, marks.by_id), marks.stops(sampling.stop or ())),
            grammar=self._grammar(expected) if expected.constrained else None,
            more_stop_ids={marks.token_ids[marker] for marker in chat_format.stop_markers if marker in marks.token_ids},
            resume_points=prompter.resume_points(prompt, ids) if self.takes_snapshots else None,
        )
        return submission, ReplyParser(chat_format, marks, expected)

    def _grammar(self, expected: Expected) -> tuple[str, str]:
        """Its Lark, and the argument that asked for it."""
        size = sum(len(json.dumps(function["parameters"], ensure_ascii=False)) for function in expected.tools.values())
        if size > MOST_SCHEMA_CHARACTERS:
            raise ValueError(
                f"the parameters of tools have {size:,} characters, and the limit for enforcing them is"
                f" {MOST_SCHEMA_CHARACTERS:,}; give fewer tools, or name one in tool_choice"
            )
        for name, function in expected.tools.items():
            checked_schema(f"the schema of {name} in tools", function["parameters"])
        grammar = Grammar(self.prompter.marks.token_ids)
        field = "tool_choice" if expected.required else "json_schema"
        if expected.allows_any_content:
            field = "a strict tool"
        return grammar.lark(self.prompter.format.grammar(grammar, expected)), field
