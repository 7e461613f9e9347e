"""Builds a trace from the usage that a pool reports."""

import array

import numpy as np

from jax_moe_offload.checks import check_count
from jax_moe_offload.placement.files import PathLike
from jax_moe_offload.placement.trace import MAX_ID, Trace
from jax_moe_offload.placement.usage import Usage


class TraceRecorder:
    """Call it with each `Usage` of a generation at batch 1. Usage before the first request, a warm-up, is ignored."""

    def __init__(self, layers: int, experts: int) -> None:
        self._experts = check_count("experts", experts, 1, MAX_ID + 1)
        self._choices = [array.array("H") for _ in range(check_count("layers", layers, 1))]
        self._tokens = np.zeros(layers, np.int64)
        self._requests: list[tuple[int, int]] = []  # Each one's first token, and the length of its prompt.

    def begin_request(self, prompt_tokens: int) -> None:
        """Starts a request whose first `prompt_tokens` tokens are its prompt. Call `pool.wait()` first."""
        self._requests.append((self._whole_tokens(), check_count("prompt_tokens", prompt_tokens, 0)))

    def __call__(self, usage: Usage) -> None:
        if not self._requests:
            return
        np.add.at(self._tokens, usage.call_layer, usage.call_tokens)
        ids = (usage.expert % self._experts).astype(np.uint16)
        bounds = np.searchsorted(usage.call, np.arange(len(usage.call_layer) + 1)).tolist()
        for layer, start, stop in zip(usage.call_layer.tolist(), bounds[:-1], bounds[1:], strict=True):
            self._choices[layer].frombytes(ids[start:stop].tobytes())

    def trace(self) -> Trace:
        """Returns everything recorded so far. Call `pool.wait()` first."""
        tokens = self._whole_tokens()
        if not tokens:
            raise ValueError("the trace has no tokens; call begin_request(), run the model, then call pool.wait()")
        counts = sorted({len(choices) for choices in self._choices})
        if len(counts) > 1 or counts[0] % tokens:
            raise ValueError(
                f"the layers made {counts} choices for {tokens} tokens; a trace needs the same top_k throughout, "
                "and no id out of range"
            )
        experts = np.stack([np.array(choices, np.uint16).reshape(tokens, -1) for choices in self._choices], axis=1)
        starts, prompts = np.array(self._requests).T
        request = np.searchsorted(starts, np.arange(tokens), side="right") - 1
        return Trace(experts, request, np.arange(tokens) >= (starts + prompts)[request], self._experts)

    def save(self, path: PathLike) -> None:
        self.trace().save(path)

    def _whole_tokens(self) -> int:
        fewest, most = self._tokens.argmin(), self._tokens.argmax()
        if self._tokens[fewest] != self._tokens[most]:
            raise ValueError(
                f"layer {most} has reported {self._tokens[most]} tokens and layer {fewest} {self._tokens[fewest]}; "
                "call pool.step() after every step, so that the routing log loses nothing, and pool.wait() at the end"
                ". A model that runs some layers several times cannot be traced"
            )
        return int(self._tokens[0])
