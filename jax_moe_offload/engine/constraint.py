"""Holds an answer to a grammar. llguidance says which tokens may come next, and the sampler gets that as a mask."""

import contextlib
import copy
import functools
from collections.abc import Iterable
from typing import Self

import llguidance
import numpy as np
import tokenizers

from jax_moe_offload.checkpoint import Tokenizer

_END = "<|end of grammar|>"
# A row of llguidance's Earley parser has a few items for each key that may come next, or for each tool.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000, step_max_items=500_000, step_lexer_fuel=2_000_000, verbose_errors=False
)
_validate = llguidance.LLMatcher.validate_grammar


def mask_bytes(vocabulary: int) -> int:
    return -(-vocabulary // 8)


def grammar_error(lark: str) -> str:
    """Why llguidance cannot compile this grammar, or an empty string if it can."""
    return _reason(_validate(lark, limits=_LIMITS))


def _reason(error: str) -> str:
    return error.partition("\n")[0].rpartition("JSON schema: ")[2][:300]


class Constraint:
    """One answer's place in its grammar. Once the request is submitted, only the engine's thread uses it."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int, stop_ids: Iterable[int], field: str) -> None:
        self._matcher, self._vocabulary, self._field = matcher, vocabulary, field
        self._stop_ids = [token for token in stop_ids if 0 <= token < vocabulary]
        self._mask: np.ndarray | None = None
        self._ahead: list[tuple[int, np.ndarray]] = []  # drafts, each with the mask after it

    def mask(self) -> np.ndarray:
        """A bit for each token that may come next, the lowest first. Stop ids may come only where the grammar ends."""
        if self._mask is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=self._vocabulary, bitorder="little")
            allowed[self._stop_ids] = self._matcher.is_accepting()
            self._mask = np.packbits(allowed, bitorder="little")
        return self._mask

    def masks(self, drafts: Iterable[int]) -> list[np.ndarray]:
        """The next mask, and the one after each draft, as far as the grammar allows them."""
        first, fork, self._ahead = self.mask(), None, []
        for token in drafts:
            if token < 0 or token in self._stop_ids or not (fork or self)._allows(token):
                break
            fork = fork or self.fork()
            fork._matcher.consume_token(token)
            fork._mask = None
            mask = fork.mask()
            if fork._matcher.is_error():  # `accept` must meet the error itself.
                break
            self._ahead.append((token, mask))
        return [first, *(mask for _, mask in self._ahead)]

    def _allows(self, token: int) -> bool:
        return bool(self.mask()[token // 8] >> token % 8 & 1)

    def accept(self, token: int) -> None:
        if not self._allows(token):
            self.check()
            raise ValueError(f"{self._field} allows no token here that logit_bias and the stop ids leave; relax one")
        if token not in self._stop_ids:
            self._matcher.consume_token(token)
        foreseen = self._ahead and self._ahead[0][0] == token
        self._mask, self._ahead = (self._ahead[0][1], self._ahead[1:]) if foreseen else (None, [])
        self.check()

    def skip(self, tokens: list[int]) -> None:
        """Moves past the start of the answer, which the prompt holds."""
        self._mask = None
        if self._matcher.try_consume_tokens(tokens) < len(tokens):
            raise ValueError(
                f"messages ends with the start of an answer that {self._field} does not allow; change either"
            )

    def fork(self) -> Self:
        """A copy, for another answer that goes on from the same place in the grammar."""
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        return fork

    def check(self) -> None:
        if self._matcher.is_error():
            reason = _reason(self._matcher.get_error())
            raise ValueError(f"{self._field} cannot be enforced ({reason}); simplify the schema")

    @property
    def complete(self) -> bool:
        """Whether the grammar lets nothing follow."""
        return self._matcher.is_stopped()


class GrammarCompiler:
    """Compiles grammars in the client's thread. llguidance releases the GIL, so the engine goes on meanwhile."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary

    def compile(self, lark: str, field: str, stop_ids: Iterable[int]) -> Constraint:
        """`field` is the argument that asked for the grammar, which errors name."""
        matcher = llguidance.LLMatcher(self._token_trie, lark, log_level=0, limits=_LIMITS)
        constraint = Constraint(matcher, self._vocabulary, stop_ids, field)
        constraint.mask()  # The first mask is the slowest, so it is made here and not in the engine's thread.
        constraint.check()
        return constraint

    def warm_up(self) -> None:
        """Builds the trie of tokens early, since that holds the GIL. If it fails, only grammars are refused later."""
        with contextlib.suppress(ValueError):
            _ = self._token_trie

    @functools.cached_property
    def _token_trie(self) -> llguidance.LLTokenizer:
        # llguidance needs an end token. It gets one of its own, since a model's stop ids may be none, or ordinary text.
        extended = tokenizers.Tokenizer.from_str(self._tokenizer.to_json())
        extended.add_special_tokens([_END])
        end = extended.token_to_id(_END)
        assert end is not None
        size = max(self._vocabulary, end + 1)
        try:
            read = llguidance.LLTokenizer(extended.to_str(), n_vocab=size, eos_token=end, slices=[])
        except ValueError as error:
            raise ValueError(f"json_schema and tool_choice cannot be enforced with this tokenizer ({error})") from error
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(read, self._tokenizer)))


class _Vocabulary:
    """llguidance takes any added token like `<think>` for special, and so allows it in no string. Here it is text.

    A grammar can still name it as a marker, and where it does, that reading wins.
    """

    bos_token_id = None

    def __init__(self, read: llguidance.LLTokenizer, tokenizer: Tokenizer) -> None:
        ids, plain = range(read.vocab_size), set(tokenizer.added_tokens().values()) - tokenizer.special_ids
        self.eos_token_id, self._read = read.eos_token, read
        self.special_token_ids = [token for token in ids if read.is_special_token(token) and token not in plain]
        self.tokens = [read.decode_bytes([token]) for token in ids]

    def __call__(self, text: bytes) -> list[int]:
        return self._read.tokenize_bytes(text)
