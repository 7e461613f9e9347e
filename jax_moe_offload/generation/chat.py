"""A conversation with a model."""

import bisect
import collections
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from jax_moe_offload.checks import check_count
from jax_moe_offload.conversation.chat_formats.turn import Expected
from jax_moe_offload.conversation.messages import checked_content, checked_text
from jax_moe_offload.conversation.prompter import Conversation
from jax_moe_offload.conversation.reply import Reply, ReplyStream, ReplyTextStream
from jax_moe_offload.conversation.responder import Responder
from jax_moe_offload.engine.prefix_cache import common_length
from jax_moe_offload.engine.text import Detokenizer
from jax_moe_offload.errors import PromptTooLongError
from jax_moe_offload.streams import BaseStream, Generation, Stream

if TYPE_CHECKING:
    from jax_moe_offload.generation.llm import LLM

Message = dict[str, Any]  # "role" and "content": a text or, with images, a list of parts
_Kind = TypeVar("_Kind", ReplyStream, ReplyTextStream)

# The model's own tokens are remembered for so many turns, so that an edit that far back still finds them.
_SPELLINGS = 8


class _Spelling(NamedTuple):
    """The conversation up to the end of an answer, and the tokens in which the model saw and wrote it."""

    text: str
    ids: list[int]


class Chat:
    """What `LLM.chat` returns. `messages` is the conversation so far, and may be edited between turns."""

    def __init__(
        self,
        llm: "LLM",
        responder: Responder,
        system: str | None,
        sampling: Mapping[str, Any],
        variables: dict[str, Any],
    ) -> None:
        self.messages: list[Message] = [] if system is None else [_message("system", system)]
        self._llm, self._responder, self._prompter = llm, responder, responder.prompter
        self._variables = self._prompter.adapt_variables(variables)
        self._tokenizer, self._encode = self._prompter.tokenizer, self._prompter.encoder.encode
        self.sampling = responder.sampling(sampling)
        self._spellings: collections.deque[_Spelling] = collections.deque(maxlen=_SPELLINGS)
        self._open: Callable[[], BaseStream | None] = lambda: None  # weak, so that dropping a stream cancels it

    def send(self, text: str, max_new_tokens: int | None = None, *, images: Sequence[object] = ()) -> Reply:
        """Returns the answer to the user's `text`, and adds both to `messages`. It may fill the context.

        `images` come before the text. Each is a `Path`, a file's bytes, a PIL image or a data URL.
        """
        return self.events(text, max_new_tokens, images=images).result()

    def stream(self, text: str, max_new_tokens: int | None = None, *, images: Sequence[object] = ()) -> Stream:
        """`send`, in pieces. The next turn ends an unfinished answer, which is kept as far as it was read."""
        return self._start(ReplyTextStream, _question(text, images), max_new_tokens)

    def events(self, text: str, max_new_tokens: int | None = None, *, images: Sequence[object] = ()) -> ReplyStream:
        """`stream`, with the reasoning told from the content."""
        return self._start(ReplyStream, _question(text, images), max_new_tokens)

    def make_room(self, text: str, answer_tokens: int, *, images: Sequence[object] = ()) -> list[Message]:
        """Removes the oldest turns if `text` and an answer of that length would not fit, and returns their messages.

        The system's message stays. It frees half of the context, since every cut makes the model read the rest again.
        Nothing is removed for a text that is too long even alone.
        """
        context, question = self._llm.plan.max_context, _question(text, images)
        most = context - check_count("answer_tokens", answer_tokens, 0, context)
        starts = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        if not starts or self._fits([*self.messages, question], most):
            return []
        first, cuts = starts[0], [*starts[1:], len(self.messages)]

        def fits_after(cut: int, tokens: int) -> bool:
            return self._fits([*self.messages[:first], *self.messages[cut:], question], tokens)

        if not fits_after(cuts[-1], context):
            return []
        # The latest turn is worth more than the spare room, so it goes only if it must.
        last = len(cuts) - (2 if len(cuts) > 1 and fits_after(cuts[-2], most) else 1)
        cut = cuts[bisect.bisect_left(cuts, True, hi=last, key=lambda cut: fits_after(cut, min(most, context // 2)))]
        removed, self.messages[first:cut] = self.messages[first:cut], []
        return removed

    def _conversation(self, messages: list[Message]) -> Conversation:
        album, as_text = self._responder.new_album(), list(messages)
        for index, message in enumerate(messages):
            if isinstance(parts := message.get("content"), list):
                content = checked_content(f"messages[{index}].content", parts, message["role"], album)
                as_text[index] = message | {"content": content}
        return Conversation(self._prompter.escape(as_text), self._variables, album=album)

    def _fits(self, messages: list[Message], tokens: int) -> bool:
        try:
            conversation = self._conversation(messages)
        except PromptTooLongError:  # It has too many images.
            return False
        if self._prompter.count(conversation) > tokens:  # Unlike `render`, it takes a text of any length.
            return False
        prompt = self._prompter.render(conversation)
        return len(self._as_spelled(prompt.text, prompt.ids)) <= tokens

    def _start(self, kind: type[_Kind], question: Message, max_new_tokens: int | None) -> _Kind:
        reply = _message("assistant", "")
        prompt = self._prompter.render(self._conversation([*self.messages, question]))
        ids = self._as_spelled(prompt.text, prompt.ids)
        request = self._responder.request_for(prompt, ids, self.sampling, Expected())
        submission, parser = self._llm.prepare_reply(request, max_new_tokens), request.new_parser()
        stream = kind(submission, parser)
        if (unfinished := self._open()) is not None:
            unfinished.close()
        self._open = weakref.ref(stream)
        stop_ids = submission.sequence.request.stop_ids

        def on_finish(answer: Generation) -> None:
            if answer.finish_reason != "cancelled":
                reply["content"] = answer.text
                self._remember(prompt.text, ids, answer, stop_ids)

        stream.observers.append(lambda _: reply.update(content=parser.text))
        stream.on_finish = on_finish
        self.messages += [question, reply]
        return stream

    def _as_spelled(self, prompt: str, usual: list[int]) -> list[int]:
        """The prompt's ids, with earlier answers in the tokens that the model wrote.

        It may spell a word in other tokens than the tokenizer's `usual` ones, which would miss the prefix cache.
        """
        candidates = (spelling for spelling in self._spellings if prompt.startswith(spelling.text))
        seen = max(candidates, key=lambda spelling: len(spelling.text), default=None)
        if seen is None or common_length(usual, seen.ids) == len(seen.ids):
            return usual
        start = self._encode(seen.text)
        is_clean_cut = common_length(usual, start) == len(start)
        ids = seen.ids + (usual[len(start) :] if is_clean_cut else self._encode(prompt.removeprefix(seen.text)))
        # Some tokenizers put a space before any text that they encode alone.
        return ids if is_clean_cut or self._tokenizer.decode(ids) == self._tokenizer.decode(usual) else usual

    def _remember(self, prompt: str, ids: list[int], answer: Generation, stop_ids: frozenset[int]) -> None:
        if answer.stop_string is None:  # Otherwise the text has been cut somewhere inside the tokens.
            written = answer.token_ids[: -1 if answer.token_ids[-1] in stop_ids else None]
            behind_prompt = Detokenizer(self._tokenizer, ids)  # It keeps the leading space that the answer drops.
            text = "".join(map(behind_prompt.add, written)) + behind_prompt.held_text()
            self._spellings.append(_Spelling(prompt + text, ids + written))


def _question(text: str, images: Sequence[object]) -> Message:
    question = _message("user", text)
    if not isinstance(images, list | tuple):
        raise TypeError(f"images is of type {type(images).__name__}; give a list")
    if not images:
        return question
    from jax_moe_offload.conversation.pictures import lasting  # Most programs never need Pillow.

    parts = [{"type": "image", "image": lasting(f"images[{index}]", image)} for index, image in enumerate(images)]
    return question | {"content": [*parts, {"type": "text", "text": text}]}


def _message(role: str, content: str) -> Message:
    if not isinstance(content, str):
        raise TypeError(f"the {role}'s message is of type {type(content).__name__}; give a string")
    return {"role": role, "content": checked_text(f"the {role}'s message", content)}
