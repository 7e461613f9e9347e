"""Checks what a user gives as a prompt, and turns it into token ids."""

from collections.abc import Sequence

import jax
import numpy as np

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.errors import PromptTooLongError

TokenIds = Sequence[int] | np.ndarray | jax.Array
Prompt = str | TokenIds

_PIECE_CHARACTERS = 2**16
_ALWAYS_ALLOWED, _CHARACTERS_PER_TOKEN = 2**20, 16  # Prose and code have 3 to 5 characters to a token.
_TOKENS_PER_CUT = 32  # far more than cutting a text in two adds


def is_batch(prompt: object) -> bool:
    """Tells a list of prompts from a list of token ids."""
    if isinstance(prompt, np.ndarray | jax.Array):
        return prompt.ndim == 2 and len(prompt) > 0
    return isinstance(prompt, list | tuple) and any(isinstance(p, Sequence) or np.ndim(p) for p in prompt[:1])


def check_text_length(text: str, tokenizer: Tokenizer, max_context: int) -> None:
    """Refuses a text that is far too long without tokenizing all of it, which takes seconds for each megabyte."""
    if len(text) > (most := max(_ALWAYS_ALLOWED, _CHARACTERS_PER_TOKEN * max_context)):
        raise PromptTooLongError(
            f"the prompt has {len(text):,} characters, and the limit is {most:,} while max_context is {max_context};"
            " shorten it"
        )
    tokens = 0
    for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
        cancellation_point()
        tokens += len(tokenizer.encode(text[end - _PIECE_CHARACTERS : end], add_special_tokens=False)) - _TOKENS_PER_CUT
        if tokens > max_context:
            estimate = tokens * len(text) // end
            raise PromptTooLongError(
                f"the prompt has about {estimate} tokens, and max_context is {max_context};"
                " shorten it, or load with a larger max_context",
                (estimate, max_context),
            )


def prompt_ids(
    prompt: Prompt, tokenizer: Tokenizer | None, vocabulary: int, max_context: int, max_new_tokens: int
) -> np.ndarray:
    if isinstance(prompt, str):
        if tokenizer is None:
            raise ValueError("the checkpoint has no tokenizer.json, so it cannot take text; give token ids")
        check_text_length(prompt, tokenizer, max_context)
        prompt = tokenizer.encode(prompt)
    ids = np.asarray(prompt)
    if ids.size == 0:
        raise ValueError("the prompt is empty; give at least one token")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(f"the token ids are {ids.dtype} of shape {list(ids.shape)}; give one flat list of integers")
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise ValueError(f"token id {outside[0]} is not in the vocabulary; use 0 to {vocabulary - 1}")
    check_prompt_length(len(ids), max_context, max_new_tokens)
    return ids.astype(np.int32)


def check_prompt_length(tokens: int, max_context: int, max_new_tokens: int) -> None:
    if tokens > max_context:
        raise PromptTooLongError(
            f"the prompt has {tokens} tokens, and max_context is {max_context};"
            f" shorten it, or load with max_context={tokens + max_new_tokens}",
            (tokens, max_context),
        )
