"""Turns a conversation into a prompt, in a checkpoint's chat template."""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.conversation.chat_formats import format_of
from jax_moe_offload.conversation.chat_formats.base import Function, Message
from jax_moe_offload.conversation.markers import CUT, Marks, PromptEncoder
from jax_moe_offload.conversation.template import ChatTemplate, sampling_defaults
from jax_moe_offload.engine.prefix_cache import common_length
from jax_moe_offload.engine.prompts import check_text_length

_ANY_TEXT = "\N{OBJECT REPLACEMENT CHARACTER}"  # No real message begins with it.
_PROBE = "probe_0a1"  # a tool's name


class Conversation(NamedTuple):
    """What the template is given."""

    messages: list[Message]
    variables: Mapping[str, Any]


class Rendered(NamedTuple):
    conversation: Conversation
    text: str
    ids: list[int]


class _Abilities(NamedTuple):
    """Of a template."""

    shows_tools: bool
    shows_calls: bool
    takes_dict_arguments: bool
    takes_two_user_turns: bool


class Prompter:
    def __init__(self, tokenizer: Tokenizer, max_context: int) -> None:
        self.tokenizer, self._max_context = tokenizer, max_context
        self.sampling = sampling_defaults(tokenizer.folder)
        self._template = ChatTemplate(tokenizer.folder, tokenizer.named_tokens)
        self.format = format_of(self._template.source)
        self.marks = Marks(tokenizer, self.format.all_markers)
        self.encoder = PromptEncoder(tokenizer)

    def escape(self, messages: Sequence[Message]) -> list[Message]:
        """Returns copies in which text that spells a control token stays text.

        The system's and the assistant's own content may use tags that are not special tokens, such as `<think>`.
        """
        escaped = []
        for message in messages:
            trusted = ("content",) if message.get("role") in ("system", "assistant") else ()
            escaped.append({key: self.encoder.escape(value, key in trusted) for key, value in message.items()})
        return escaped

    def adapt(self, messages: list[Message], functions: Sequence[Function], variables: dict[str, Any]) -> Conversation:
        """From what `checked_messages` and `checked_tools` return. It makes up for what the template leaves out."""
        messages = self.format.adapt_messages(self.escape(messages))
        if not self._abilities.takes_two_user_turns:
            messages = _join_user_turns(messages)
        for message in messages:
            if "tool_calls" in message:
                self._adapt_calls(message)
        if not functions:
            return Conversation(messages, variables)
        functions = [self.format.adapt_function(self.encoder.escape(function)) for function in functions]
        if self.format.has_tools and self._abilities.shows_tools:
            tools = [{"type": "function", "function": function} for function in functions]
            return Conversation(messages, variables | {"tools": tools})
        if (description := self.format.describe_tools(functions)) is None:
            raise ValueError("tools cannot be used: this model's chat template has no known format for tool calls")
        system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        return Conversation([{"role": "system", "content": "\n\n".join([*system, description])}, *messages], variables)

    def render(self, conversation: Conversation) -> Rendered:
        text = self._template.render(*conversation)
        check_text_length(text.replace(CUT, ""), self.tokenizer, self._max_context)
        return Rendered(conversation, text, self.encoder.encode(text))

    def resume_points(self, prompt: Rendered, ids: list[int]) -> tuple[int, ...]:
        """The lengths of `ids` that later prompts will begin with. `ids` may spell earlier answers in other tokens."""
        messages, variables = prompt.conversation
        # Any conversation with this system prompt and these tools. Some templates refuse to render those alone.
        system = messages[:1] if messages[0].get("role") == "system" else []
        points = [self._shared_tokens([*system, _turn("user", _ANY_TEXT)], variables, ids)]
        # The user's next turn. Once an answer is over, a template may drop its opening and its reasoning.
        answered = [*messages, _turn("assistant", _ANY_TEXT), _turn("user", "?")]
        shared = [self._shared_tokens(answered, variables, prompt.ids)]
        # The next tool result, for which the template keeps the reasoning so far.
        if messages[-1].get("role") != "user":
            shared.append(self._shared_tokens(messages, variables, prompt.ids, opening=False))
        return *points, *(len(ids) - max(len(prompt.ids) - tokens, 1) for tokens in shared)

    def _shared_tokens(
        self, messages: list[Message], variables: Mapping[str, Any], ids: list[int], opening: bool = True
    ) -> int:
        return common_length(self.encoder.encode(self._try(messages, variables, opening)), ids)

    def _try(self, messages: list[Message], variables: Mapping[str, Any], opening: bool = True) -> str:
        """Empty if the template refuses this conversation, which the user never asked for."""
        try:
            return self._template.render(messages, variables, opening)
        except ValueError:
            return ""

    def _adapt_calls(self, message: Message) -> None:
        functions = [call["function"] for call in message["tool_calls"]]
        if not self._abilities.shows_calls:
            if (text := self.format.write_calls(functions)) is None:
                raise ValueError("messages cannot have tool_calls: this model's chat template does not show them")
            message["content"] = message.get("content", "") + text
            del message["tool_calls"]
        elif not self._abilities.takes_dict_arguments:
            for function in functions:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)

    @functools.cached_property
    def _abilities(self) -> _Abilities:
        """They are found by trying, since each family's template exists in many edited versions."""
        question = _turn("user", "?")

        def shows_call(arguments: object) -> bool:
            call = {"id": "a" * 9, "type": "function", "function": {"name": _PROBE, "arguments": arguments}}
            result = _turn("tool", "!") | {"tool_call_id": call["id"]}
            messages = [question, _turn("assistant", "") | {"tool_calls": [call]}, result]
            return _PROBE in self._try(self.format.adapt_messages(messages), {})  # Kimi's name is only in the id.

        function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        takes_dicts = shows_call({"key": "value"})
        return _Abilities(
            shows_tools=_PROBE in self._try([question], {"tools": [{"type": "function", "function": function}]}),
            shows_calls=takes_dicts or shows_call("{}"),
            takes_dict_arguments=takes_dicts,
            takes_two_user_turns=bool(self._try([question, question], {})),
        )


def _join_user_turns(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        turns = list(run)
        joined += [_turn(role, "\n\n".join(turn["content"] for turn in turns))] if role == "user" else turns
    return joined


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}
