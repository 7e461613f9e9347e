"""llama.cpp's GGUF files, presented as the Hugging Face checkpoints that they were converted from."""

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.gguf.config import read_config
from jax_moe_offload.checkpoint.gguf.files import Files
from jax_moe_offload.checkpoint.gguf.locate import Location, locate
from jax_moe_offload.checkpoint.gguf.tensors import GgufTensors
from jax_moe_offload.checkpoint.gguf.vocabulary import read_stop_ids, read_tokenizer
from jax_moe_offload.checkpoint.tokenizer import Tokenizer

__all__ = ["GgufTensors", "Location", "locate", "read"]


def read(location: Location) -> tuple[Config, GgufTensors, Tokenizer | None, frozenset[int]]:
    """The parts of a `Checkpoint`, from the headers alone."""
    files = Files(location)
    config = read_config(files)
    vocabulary_size = config.integer("vocab_size")
    tokenizer = read_tokenizer(files.metadata, files.origin, vocabulary_size)
    return config, GgufTensors(files, config), tokenizer, read_stop_ids(files.metadata, tokenizer, vocabulary_size)
