"""Makes the request for a conversation's next turn."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax_moe_offload.conversation.album import Album
from jax_moe_offload.conversation.chat_formats.turn import Expected
from jax_moe_offload.conversation.enforcement import answer_grammar
from jax_moe_offload.conversation.history import take_unfinished
from jax_moe_offload.conversation.markers import CUT
from jax_moe_offload.conversation.messages import (
    ToolChoice,
    checked_messages,
    checked_tools,
    checked_variables,
    chosen_tools,
)
from jax_moe_offload.conversation.prompter import Conversation, Prompter, Rendered
from jax_moe_offload.conversation.reply import ReplyParser
from jax_moe_offload.engine.images import PlacedImage
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.text import AnswerText, MarkingDetokenizer, Marks

_PROMPT_END = 32  # characters, which is room for a marker and the white space after it


@dataclasses.dataclass(frozen=True)
class ReplyRequest:
    """What a conversation asks of the model. Any number of answers may share it, each with its own text and parser."""

    prompt: list[int]
    images: tuple[PlacedImage, ...]
    sampling: Sampling
    grammar: tuple[str, str] | None  # its Lark, and the argument that asked for it
    prefill_ids: list[int]  # the start of the answer, which the grammar has to be led through
    stop_ids: frozenset[int]
    resume_points: tuple[int, ...] | None
    _prompter: Prompter
    _marks: Marks
    _expected: Expected
    _outline: str

    def new_text(self) -> AnswerText:
        """The detokenizer for one answer. It looks for no stop strings, since only the parser knows what is content."""
        return AnswerText(MarkingDetokenizer(self._prompter.tokenizer, self._marks.by_id, self.prefill_ids))

    def new_parser(self) -> ReplyParser:
        parser = ReplyParser(self._prompter.format, self._marks, self._expected)
        parser.skip(self._outline)
        return parser


@dataclasses.dataclass(frozen=True)
class Responder:
    """Turns messages, tools and settings into a `ReplyRequest`, which the `LLM` runs. It needs no model itself."""

    prompter: Prompter
    takes_snapshots: bool
    blindness: str | None = None  # why the model cannot see, if it has an encoder that was left out

    def new_album(self) -> Album:
        return Album(self.prompter.tower) if self.blindness is None else Album(blindness=self.blindness)

    def sampling(self, options: Mapping[str, Any]) -> Sampling:
        """What is left out, or is None, follows the checkpoint."""
        given = {name: value for name, value in options.items() if value is not None}
        return dataclasses.replace(self.prompter.sampling, **given)

    def conversation(
        self, messages: object, tools: object, variables: object, tool_choice: object = "auto"
    ) -> tuple[Conversation, ToolChoice]:
        album = self.new_album()
        (history, unfinished), functions = take_unfinished(checked_messages(messages, album)), checked_tools(tools)
        choice = chosen_tools(tool_choice, functions)
        # Only a grammar stops a model from calling a tool that it has been shown, so without one the others are hidden.
        shown = functions if choice.required else choice.allowed
        conversation = self.prompter.adapt(history, list(shown.values()), checked_variables(variables))
        return conversation._replace(unfinished=unfinished, album=album), choice

    def request(
        self, conversation: Conversation, choice: ToolChoice, parallel_tool_calls: object, sampling: Sampling
    ) -> ReplyRequest:
        if not isinstance(parallel_tool_calls, bool):
            raise ValueError(f"parallel_tool_calls={parallel_tool_calls!r:.80} is not valid; give True or False")
        expected = Expected("", choice.allowed, choice.once or not parallel_tool_calls, choice.required)
        prompt = self.prompter.render(conversation)
        return self.request_for(prompt, prompt.ids, sampling, expected)

    def request_for(self, prompt: Rendered, ids: list[int], sampling: Sampling, expected: Expected) -> ReplyRequest:
        """`ids` may spell the prompt in other tokens than its own."""
        prompter, markers = self.prompter, self.prompter.marks.token_ids
        expected = dataclasses.replace(
            expected,
            prompt_end=prompt.text[-_PROMPT_END:],
            json_schema=sampling.json_schema,
            strict_schema=sampling.strict_schema,
            stops=tuple(sampling.stop or ()),
        )
        return ReplyRequest(
            *prompter.with_images(prompt, ids),
            sampling,
            answer_grammar(prompter.format, markers, expected) if expected.constrained else None,
            prompter.encoder.encode(CUT + prompt.prefill.text) if prompt.prefill.text else [],
            frozenset(markers[marker] for marker in prompter.format.stop_markers if marker in markers),
            prompter.resume_points(prompt, ids) if self.takes_snapshots else None,
            prompter,
            prompter.marks.with_stops(prompter.tokenizer, expected.stops),
            expected,
            prompt.prefill.outline,
        )
