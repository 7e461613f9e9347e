"""A conversation with a model."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.engine.prefix_cache import common_length
from jax_moe_offload.engine.text import Detokenizer
from jax_moe_offload.generation.prompts import check_text_length
from jax_moe_offload.generation.stream import Generation, Stream
from jax_moe_offload.generation.template import ChatTemplate, sampling_defaults

Message = dict[str, str]  # "role" and "content"

_SPELLINGS = 8  # turns back that an edit may go and still find the model's own tokens


class _Spelling(NamedTuple):
    """The conversation up to the end of an answer, and the tokens in which the model saw and wrote it."""

    text: str
    ids: list[int]


class Chat:
    """What `LLM.chat` returns. `messages` is the conversation so far, and may be edited between turns."""

    def __init__(
        self,
        answer: Callable[..., Stream],
        tokenizer: Tokenizer,
        max_context: int,
        system: str | None,
        sampling: Mapping[str, Any],
        variables: Mapping[str, Any],
    ) -> None:
        self.messages: list[Message] = [] if system is None else [_message("system", system)]
        self.sampling = dataclasses.replace(sampling_defaults(tokenizer.folder), **sampling)
        self._answer, self._tokenizer, self._variables = answer, tokenizer, variables
        self._template, self._max_context = ChatTemplate(tokenizer.folder, tokenizer.named_tokens), max_context
        self._spellings: collections.deque[_Spelling] = collections.deque(maxlen=_SPELLINGS)
        self._open: Callable[[], Stream | None] = lambda: None  # weak, so that dropping a stream cancels it

    def send(self, text: str, max_new_tokens: int = 1024) -> Generation:
        """Returns the answer to the user's `text`, and adds both to `messages`."""
        return self.stream(text, max_new_tokens).result()

    def stream(self, text: str, max_new_tokens: int = 1024) -> Stream:
        """`send`, in pieces. The next turn ends an unfinished answer, which is kept as far as it was read."""
        question, reply = _message("user", text), _message("assistant", "")
        messages = [*self.messages, question]
        prompt = self._template.render(messages, self._variables)
        check_text_length(prompt, self._tokenizer, self._max_context)
        usual = self._encode(prompt)
        ids = self._as_spelled(prompt, usual)
        points = self._after_system(messages, ids), len(ids) - self._opening_tokens(messages, usual)
        stream = self._answer(ids, max_new_tokens, self.sampling, continues=False, resume_points=points)
        if (unfinished := self._open()) is not None:
            unfinished.close()
        self._open = weakref.ref(stream)
        stream.observers.append(lambda piece: reply.update(content=reply["content"] + piece))
        stream.on_finish = lambda answer: self._remember(prompt, ids, answer)
        self.messages += [question, reply]
        return stream

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _as_spelled(self, prompt: str, usual: list[int]) -> list[int]:
        """A model may spell a word in other tokens than the tokenizer would. Keeping its own keeps its cache."""
        candidates = (spelling for spelling in self._spellings if prompt.startswith(spelling.text))
        seen = max(candidates, key=lambda spelling: len(spelling.text), default=None)
        if seen is None or common_length(usual, seen.ids) == len(seen.ids):
            return usual
        start = self._encode(seen.text)
        is_clean_cut = common_length(usual, start) == len(start)
        ids = seen.ids + (usual[len(start) :] if is_clean_cut else self._encode(prompt.removeprefix(seen.text)))
        # Some tokenizers put a space before any text that they encode alone.
        return ids if is_clean_cut or self._tokenizer.decode(ids) == self._tokenizer.decode(usual) else usual

    def _remember(self, prompt: str, ids: list[int], answer: Generation) -> None:
        # Otherwise the text has been cut somewhere inside the tokens.
        if answer.finish_reason != "cancelled" and answer.stop_string is None:
            written = answer.token_ids[: -1 if answer.finish_reason == "stop" else None]
            behind_prompt = Detokenizer(self._tokenizer, ids)  # It keeps the leading space that the answer drops.
            text = "".join(map(behind_prompt.add, written)) + behind_prompt.held_text()
            self._spellings.append(_Spelling(prompt + text, ids + written))

    def _after_system(self, messages: list[Message], ids: list[int]) -> int:
        """How many tokens any chat with this system prompt begins with. Some templates refuse to render it alone."""
        system = messages[:1] if messages[0].get("role") == "system" else []
        return self._shared_tokens([*system, _message("user", "\N{OBJECT REPLACEMENT CHARACTER}")], ids)

    def _opening_tokens(self, messages: list[Message], usual: list[int]) -> int:
        """Those that open the assistant's turn. A template may write them differently once that turn is over."""
        answered = [*messages, _message("assistant", "\N{OBJECT REPLACEMENT CHARACTER}"), _message("user", "?")]
        return max(len(usual) - self._shared_tokens(answered, usual), 1)

    def _shared_tokens(self, messages: list[Message], ids: list[int]) -> int:
        try:
            return common_length(self._encode(self._template.render(messages, self._variables)), ids)
        except ValueError:  # The template refuses a conversation that the user never asked for.
            return 0


def _message(role: str, content: str) -> Message:
    if not isinstance(content, str):
        raise TypeError(f"the {role}'s message is of type {type(content).__name__}; give a string")
    return {"role": role, "content": content}
