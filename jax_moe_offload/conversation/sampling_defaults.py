"""How a checkpoint wants to be sampled."""

import dataclasses

from jax_moe_offload.checkpoint.folder import CONFIG, GENERATION_CONFIG, Folder
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.errors import CheckpointError

# For the server and the chat command, as in llama.cpp. Greedy answers loop, and cannot be regenerated.
INTERACTIVE_TEMPERATURE = 0.8
SETTINGS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"


def sampling_defaults(folder: Folder, interactive: bool = False) -> Sampling:
    """As transformers reads `generation_config.json`: greedy without `do_sample`, and a top-k of 50 unless given.

    With `interactive`, a checkpoint that leaves `do_sample` out is sampled.
    """
    name = GENERATION_CONFIG if folder.has(GENERATION_CONFIG) else CONFIG  # Older checkpoints keep them there.
    config = folder.read_optional_json(name)
    given = {"top_k": config.get("top_k", 50)} | {key: config[key] for key in SETTINGS if config.get(key) is not None}
    samples = config.get("do_sample")
    try:
        if samples not in (None, False, True):
            raise ValueError(f"do_sample={samples!r:.40} is not valid; give true or false, without quotes")
        given.setdefault("temperature", 1.0 if samples else INTERACTIVE_TEMPERATURE)
        sampling = Sampling(**given)
    except ValueError as error:
        raise CheckpointError(f"{folder.path / name} cannot be used: {error}") from error
    return sampling if samples or (interactive and samples is None) else dataclasses.replace(sampling, temperature=0.0)
