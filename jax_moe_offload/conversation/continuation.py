"""Writes an unfinished answer behind its prompt, so that the model goes on with it."""

from collections.abc import Callable
from typing import NamedTuple

from jax_moe_offload.conversation.chat_formats.base import ChatFormat, Message
from jax_moe_offload.conversation.history import Unfinished

# Placeholders for the two texts. No valid text has a lone surrogate, and neither an image's `MARK` nor `CUT` has these.
_REASONING, _CONTENT = "\udbfc", "\udbfd"
_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"  # No stop string begins with it.


class Prefill(NamedTuple):
    text: str = ""  # what the model is taken to have written
    outline: str = ""  # `text` with a placeholder for the reasoning and the content, to put a parser in its state


def prefill(unfinished: Unfinished, prompt: str, chat_format: ChatFormat, render: Callable[[Message], str]) -> Prefill:
    """`prompt` ends where the answer begins. `render` gives the same conversation, ended by one more message."""
    if not unfinished.reasoning and (tagged := _tagged(unfinished.content, prompt, chat_format)):
        return tagged
    reasoning, content = _REASONING if unfinished.reasoning else "", _CONTENT if unfinished.content else ""
    if not (reasoning or content):
        return Prefill()
    # The template knows the white space best. But many write a last turn in another way than they ask for one.
    whole = render({"role": "assistant", "reasoning_content": reasoning, "content": _CONTENT})
    before, last, _ = whole.partition(content or reasoning)
    frame = before.removeprefix(prompt) + last
    is_left_open = content and _opens_reasoning(prompt, chat_format) and chat_format.end_think not in frame
    if is_left_open or not (last and before.startswith(prompt) and reasoning in frame):
        frame = chat_format.write_unfinished(prompt, reasoning, content)
    return Prefill(
        frame.replace(_REASONING, unfinished.reasoning).replace(_CONTENT, unfinished.content),
        frame.replace(_REASONING, _PLACEHOLDER).replace(_CONTENT, _PLACEHOLDER),
    )


def _opens_reasoning(prompt: str, chat_format: ChatFormat) -> bool:
    return prompt.rstrip().endswith(chat_format.think)


def _tagged(text: str, prompt: str, chat_format: ChatFormat) -> Prefill | None:
    """For content that brings its own reasoning, as in `<think>Let me see`. It is kept as it was written."""
    think, end_think = chat_format.think, chat_format.end_think
    is_open, opens = _opens_reasoning(prompt, chat_format), text.lstrip().startswith(think)
    if not (opens or (is_open and end_think in text)):
        return None
    reasoning, end, content = text.lstrip().removeprefix(think).partition(end_think)
    outline = f"{'' if is_open else think}{reasoning.strip() and _PLACEHOLDER}{end}{content.strip() and _PLACEHOLDER}"
    return Prefill(text.lstrip().removeprefix(think).lstrip() if is_open else text, outline)
