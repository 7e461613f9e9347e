"""How well a model predicts a text, which shows what packing its experts costs."""

import math

import numpy as np

from jax_moe_offload.bench.rows import Row
from jax_moe_offload.generation import LLM
from jax_moe_offload.models import Progress

WINDOW = 1024


def measure_perplexity(llm: LLM, text: str, progress: Progress) -> Row:
    """The text runs in windows that share one token, so every token but the first is scored once."""
    if llm.tokenizer is None:
        raise ValueError("the model has no tokenizer.json, so it cannot read a text; give a checkpoint that has one")
    ids, loss = np.array(llm.tokenizer.encode(text)), 0.0
    if len(ids) < 2:
        raise ValueError(f"the text has {len(ids)} tokens; give one with at least two")
    for start in range(0, len(ids) - 1, WINDOW):
        progress("Scoring", start, len(ids))
        loss -= float(llm.score([ids[start : start + WINDOW + 1]])[0].sum(dtype=np.float64))
    return {"perplexity": math.exp(loss / (len(ids) - 1)), "tokens": len(ids) - 1, "experts": llm.pool.shape.format}
