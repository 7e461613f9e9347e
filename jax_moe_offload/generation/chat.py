"""A conversation with a model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.generation.sampling import Sampling
from jax_moe_offload.generation.stream import Generation, Stream
from jax_moe_offload.generation.template import ChatTemplate, sampling_defaults

Message = dict[str, str]  # "role" and "content"


@dataclasses.dataclass(frozen=True)
class _Turn:
    prompt: str
    prompt_ids: list[int]
    answer: Stream


class Chat:
    """What `LLM.chat` returns. `messages` is the conversation so far, and may be edited between turns."""

    def __init__(
        self,
        answer: Callable[[list[int], int, Sampling], Stream],
        tokenizer: Tokenizer,
        system: str | None,
        sampling: Mapping[str, Any],
        variables: Mapping[str, Any],
    ) -> None:
        self.messages: list[Message] = [] if system is None else [_message("system", system)]
        self.sampling = dataclasses.replace(sampling_defaults(tokenizer.folder), **sampling)
        self._answer, self._tokenizer, self._variables = answer, tokenizer, variables
        self._template = ChatTemplate(tokenizer.folder)
        self._last: _Turn | None = None

    def send(self, text: str, max_new_tokens: int = 1024) -> Generation:
        """Returns the answer to the user's `text`, and adds both to `messages`."""
        return self.stream(text, max_new_tokens).result()

    def stream(self, text: str, max_new_tokens: int = 1024) -> Stream:
        """`send`, in pieces. An answer that is left unfinished stays in `messages` as far as it was read."""
        question, reply = _message("user", text), _message("assistant", "")
        prompt = self._template.render([*self.messages, question], self._variables)
        ids = self._encode(prompt)
        stream = self._answer(ids, max_new_tokens, self.sampling)
        stream.observers.append(lambda piece: reply.update(content=reply["content"] + piece))
        self.messages += [question, reply]
        self._last = _Turn(prompt, ids, stream)
        return stream

    def _encode(self, prompt: str) -> list[int]:
        """A model may spell a word in other tokens than the tokenizer would. Keeping its own keeps its cache."""
        ids, last = self._tokenizer.encode(prompt, add_special_tokens=False), self._last
        if last is None or (answer := last.answer.finished) is None:
            return ids
        seen = last.prompt + answer.text
        seen_ids = last.prompt_ids + answer.token_ids[: -1 if answer.finish_reason == "stop" else None]
        if ids[: len(seen_ids)] == seen_ids or not prompt.startswith(seen):
            return ids
        return seen_ids + self._tokenizer.encode(prompt.removeprefix(seen), add_special_tokens=False)


def _message(role: str, content: str) -> Message:
    if not isinstance(content, str):
        raise TypeError(f"the {role}'s message is of type {type(content).__name__}; give a string")
    return {"role": role, "content": content}
