"""Turns a conversation into a prompt, in a checkpoint's chat template."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.conversation.album import IMAGE_ID, MARK, Album
from jax_moe_offload.conversation.chat_formats import format_of
from jax_moe_offload.conversation.chat_formats.base import Function, Message
from jax_moe_offload.conversation.continuation import Prefill, prefill
from jax_moe_offload.conversation.efforts import EFFORTS, nearest_effort, reasoning_variables, template_efforts
from jax_moe_offload.conversation.history import PARAGRAPH, Unfinished, normalized
from jax_moe_offload.conversation.markers import CUT, PromptEncoder
from jax_moe_offload.conversation.sampling_defaults import sampling_defaults
from jax_moe_offload.conversation.template import ChatTemplate
from jax_moe_offload.engine.images import PlacedImage
from jax_moe_offload.engine.prefix_cache import common_length
from jax_moe_offload.engine.prompts import check_prompt_length, check_text_length
from jax_moe_offload.engine.text import Marks
from jax_moe_offload.models.vision.tower import Tower

_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"  # No real message begins with it.
_PROBE = "probe_0a1"  # a name to look for in what a template renders
# Up to 65,536 characters. It ends before a word if it can, where nearly every tokenizer cuts a text anyway.
_PIECE = re.compile(r".{32768,65535}\S(?= \S)|.{1,65536}", re.DOTALL)


class Conversation(NamedTuple):
    """What the template is given."""

    messages: list[Message]
    variables: Mapping[str, Any]
    unfinished: Unfinished = Unfinished()  # It follows what the template writes.
    album: Album | None = None


class Rendered(NamedTuple):
    conversation: Conversation
    text: str  # up to where the answer begins
    ids: list[int]  # of that and the prefill
    prefill: Prefill


class _Abilities(NamedTuple):
    """What a chat template shows, and what it accepts."""

    shows_tools: bool
    shows_calls: bool
    takes_dict_arguments: bool
    takes_repeated_roles: bool
    takes_user_after_result: bool
    shows_system: bool


class Prompter:
    def __init__(self, tokenizer: Tokenizer, max_context: int, tower: Tower | None = None) -> None:
        self.tokenizer, self._max_context, self.tower = tokenizer, max_context, tower
        self.sampling = sampling_defaults(tokenizer.folder)
        self._template = ChatTemplate(tokenizer.folder, tokenizer.named_tokens)
        self.format = format_of(self._template.source)
        self.marks = Marks(tokenizer, self.format.all_markers)
        self.encoder = PromptEncoder(tokenizer, tower.spellings[::2]) if tower else PromptEncoder(tokenizer)

    def escape(self, messages: Sequence[Message]) -> list[Message]:
        """Returns copies in which text that spells a control token stays text.

        The system's and the assistant's own content may use tags that are not special tokens, such as `<think>`.
        """
        escaped = []
        for message in messages:
            cancellation_point()
            trusted = ("content",) if message.get("role") in ("system", "assistant") else ()
            escaped.append({key: self.encoder.escape(value, key in trusted) for key, value in message.items()})
        return escaped

    def adapt(self, messages: list[Message], functions: Sequence[Function], variables: dict[str, Any]) -> Conversation:
        """Fits the results of `checked_messages` and `checked_tools` to the template, and adds what it would omit."""
        messages, variables = self.escape(normalized(messages)), self.adapt_variables(variables)
        messages = self.format.adapt_messages(self._adapt_roles(messages))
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
        return Conversation(
            [{"role": "system", "content": PARAGRAPH.join([*system, description])}, *messages], variables
        )

    def adapt_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Replaces an effort that the template lacks with the nearest that it has.

        For a template that reads only `reasoning_effort`, `enable_thinking` becomes an effort.
        """
        source, reasons = self._template.source, variables.get("enable_thinking")
        has_only_efforts = "reasoning_effort" in source and "enable_thinking" not in source
        if has_only_efforts and reasons is not None and "none" in self._efforts:
            variables = {"reasoning_effort": "high" if reasons else "none"} | variables
        if (effort := variables.get("reasoning_effort")) not in EFFORTS:
            return variables
        return variables | {"reasoning_effort": nearest_effort(effort, self._efforts)}

    def render(self, conversation: Conversation) -> Rendered:
        text, begun = self._write(conversation)
        check_text_length(MARK.sub("", text + begun.text).replace(CUT, ""), self.tokenizer, self._max_context)
        return Rendered(conversation, text, self.encoder.encode(text + begun.text), begun)

    def with_images(self, prompt: Rendered, ids: list[int]) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """`ids` with the vocabulary's placeholder for its images' tokens, and those images."""
        if (album := prompt.conversation.album) is None or self.tower is None or IMAGE_ID not in ids:
            return ids, ()
        check_prompt_length(len(ids), self._max_context, 1)  # before the user's images are decoded
        placeholder = self.tokenizer.token_id(self.tower.spellings[1])
        assert placeholder is not None
        return [placeholder if token == IMAGE_ID else token for token in ids], album.place(prompt.text, ids)

    def count(self, conversation: Conversation) -> int:
        """The prompt's tokens, however many. A text far past the context is taken in pieces, to bound the memory."""
        opening, begun = self._write(conversation)
        text = opening + begun.text
        pieces = enumerate(_PIECE.finditer(MARK.sub(CUT, text)))
        count = sum(len(self.encoder.encode(CUT * (index > 0) + piece[0])) for index, piece in pieces)
        count += sum(len(self.encoder.encode(mark[0])) for mark in MARK.finditer(text))
        return count if count > 2 * self._max_context else len(self.encoder.encode(text))

    def resume_points(self, prompt: Rendered, ids: list[int]) -> tuple[int, ...]:
        """The prefixes of `ids`, by length, that later prompts will share. The engine takes snapshots there.

        `ids` may spell earlier answers in other tokens than `prompt.ids`.
        """
        messages, variables, *_ = prompt.conversation
        # Any conversation with this system prompt and these tools. Some templates refuse to render those alone.
        system = messages[:1] if messages[0].get("role") == "system" else []
        points = [self._shared_tokens([*system, _turn("user", _PLACEHOLDER)], variables, ids)]
        # The user's next turn. Once an answer is over, a template may drop its opening and its reasoning.
        answered = [*messages, _turn("assistant", _PLACEHOLDER), _turn("user", "?")]
        shared = [self._shared_tokens(answered, variables, prompt.ids)]
        # The next tool result, for which the template keeps the reasoning so far.
        if messages[-1].get("role") != "user":
            shared.append(self._shared_tokens(messages, variables, prompt.ids, opening=False))
        return *points, *(len(ids) - max(len(prompt.ids) - tokens, 1) for tokens in shared)

    def _write(self, conversation: Conversation) -> tuple[str, Prefill]:
        messages, variables, (reasoning, content), _ = conversation
        text = self._template.render(messages, variables)
        escaped = Unfinished(self.encoder.escape(reasoning), self.encoder.escape(content, only_special=True))
        return text, prefill(escaped, text, self.format, lambda last: self._try([*messages, last], variables, False))

    def _shared_tokens(
        self, messages: list[Message], variables: Mapping[str, Any], ids: list[int], opening: bool = True
    ) -> int:
        return common_length(self.encoder.encode(self._try(messages, variables, opening)), ids)

    def _try(self, messages: list[Message], variables: Mapping[str, Any], opening: bool = True) -> str:
        """Renders a probe of our own. It is empty if the template refuses it, which is no error of the user's."""
        try:
            return self._template.render(messages, variables, opening)
        except ValueError:
            return ""

    def _adapt_roles(self, messages: list[Message]) -> list[Message]:
        """Mistral's templates want the user and the assistant to take turns, and some lose the system's message."""
        abilities = self._abilities
        if not abilities.shows_system and messages[0]["role"] == "system":
            messages = [_turn("user", messages[0]["content"]), *messages[1:]]
        if not abilities.takes_user_after_result:
            messages = _with_results_answered(messages)
        return messages if abilities.takes_repeated_roles else _with_repeats_joined(messages)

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
        """Found by rendering probes, since each family's template exists in many edited versions."""
        question = _turn("user", "?")

        def with_call(arguments: object, *later: Message) -> str:
            call = {"id": "a" * 9, "type": "function", "function": {"name": _PROBE, "arguments": arguments}}
            result = _turn("tool", "!") | {"tool_call_id": call["id"]}
            messages = [question, _turn("assistant", "") | {"tool_calls": [call]}, result, *later]
            return self._try(self.format.adapt_messages(messages), {})  # Kimi's name is only in the id.

        function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        takes_dicts = _PROBE in with_call({"key": "value"})
        arguments, system = {} if takes_dicts else "{}", _turn("system", _PROBE)
        calling = with_call(arguments)
        return _Abilities(
            shows_tools=_PROBE in self._try([question], {"tools": [{"type": "function", "function": function}]}),
            shows_calls=_PROBE in calling,
            takes_dict_arguments=takes_dicts,
            takes_repeated_roles=bool(self._try([question, question], {})),
            takes_user_after_result=not calling or bool(with_call(arguments, question)),
            shows_system=_PROBE in self._try([system, question, _turn("assistant", "!")], {})
            or _PROBE not in self._try([system | {"role": "user"}], {}),
        )

    @functools.cached_property
    def _efforts(self) -> list[str]:
        def accepts(effort: str) -> bool:
            return bool(self._try([_turn("user", "?")], reasoning_variables(effort, reasons=True)))

        return template_efforts(self._template.source, accepts)


def _with_results_answered(messages: list[Message]) -> list[Message]:
    answered = messages[:1]
    for before, message in itertools.pairwise(messages):
        if (before["role"], message["role"]) == ("tool", "user"):
            answered.append(_turn("assistant", ""))
        answered.append(message)
    return answered


def _with_repeats_joined(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: "" if "tool_calls" in message else message["role"]):
        turns = list(run)
        repeats = role in ("user", "assistant") and len(turns) > 1
        joined += [_turn(role, PARAGRAPH.join(turn["content"] for turn in turns))] if repeats else turns
    return joined


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}
