"""GGUF files made or changed with the `gguf` package, whose dequantisers are the reference."""

import itertools
from typing import NamedTuple

import gguf
import ml_dtypes
import numpy as np
import tokenizers


class Type(NamedTuple):
    number: int
    block: int
    block_bytes: int


# The package's release lacks Q2_0, which llama.cpp has.
TYPES = {kind.name: Type(kind.value, *gguf.GGML_QUANT_SIZES[kind]) for kind in gguf.GGMLQuantizationType}
TYPES.setdefault("Q2_0", Type(42, 64, 18))
CODEBOOKS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
# Where a block has its float16 scales.
_SCALES = {
    **dict.fromkeys(("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"), slice(0, 2)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(0, 4)),
    **dict.fromkeys(("Q3_K", "Q6_K"), slice(-2, None)),
    "Q2_K": slice(-4, None),
    **dict.fromkeys((*(kind for kind in CODEBOOKS if kind != "IQ1_M"), "Q2_0"), slice(0, 2)),
}
QUANTISED = (*_SCALES, "IQ1_M", "MXFP4", "NVFP4")


def dequantize(blocks, kind):
    if hasattr(gguf.GGMLQuantizationType, kind):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    assert kind == "Q2_0"
    scales, codes = np.split(blocks.reshape(-1, 18), [2], axis=1)
    bits = np.unpackbits(codes, axis=1, bitorder="little").astype(np.float32)
    return ((bits[:, ::2] + 2 * bits[:, 1::2] - 1) * scales.view(np.float16)).reshape(*blocks.shape[:-1], -1)


def set_scales(blocks, kind, scales):
    """Gives each of `blocks` one of the floats `scales`, or the nearest that its type can hold."""
    halves = scales.astype(np.float16)[..., None]
    if kind == "MXFP4":
        blocks[..., 0] = np.log2(np.abs(scales)).round() + 127
    elif kind == "NVFP4":
        four = np.abs(scales)[..., None] * [1, 1.5, 0.75, 1.25]
        blocks[..., :4] = np.maximum(four, 2**-9).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    elif kind == "IQ1_M":
        nibbles = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    else:
        place = blocks[..., _SCALES[kind]].view(np.float16)
        place[:] = halves * np.array([1, -0.75][: place.shape[-1]])


def write(path, metadata, tensors, **options):
    """A tensor is an array of floats, or the name of a type and its blocks. `options` are those of `GGUFWriter`."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            items = gguf.GGUFValueType.UINT64 if key.endswith("multipliers") else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), items)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            # Given bytes that are signed, the writer takes the shape as it is, and need not know the type.
            (number, block, size), blocks = TYPES[tensor[0]], tensor[1]
            writer.add_tensor(
                name, blocks.view(np.int8), (*blocks.shape[:-1], blocks.shape[-1] // size * block), number
            )
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    """The metadata and the tensors of a file of F32."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def random_blocks(kind, like, rng):
    """Blocks with every bit random but the scales', which make them as large as `like`. The package packs few types."""
    blocks = rng.integers(256, size=(like.size // TYPES[kind].block, TYPES[kind].block_bytes), dtype=np.uint8)
    scales = rng.choice([-1, -0.75, 0.75, 1], len(blocks))
    set_scales(blocks, kind, scales)
    set_scales(blocks, kind, scales * like.std() / dequantize(blocks, kind).std())
    return blocks.reshape(*like.shape[:-1], -1)


def quantised_twins(path, kinds):
    """A copy of a file of F32 whose matrices take `kinds` in turn, and an F32 file of what that copy stands for."""
    (metadata, decoded), rng, turns = read(path), np.random.default_rng(0), itertools.cycle(kinds)
    packed = {}
    for name, like in decoded.items():
        if name.endswith(".weight") and like.ndim > 1 and like.shape[-1] % 32 == 0 and "gate_inp" not in name:
            kind = next(kind for kind in turns if like.shape[-1] % TYPES[kind].block == 0)
            packed[name] = kind, random_blocks(kind, like, rng)
            decoded[name] = dequantize(packed[name][1], kind)
    ours, theirs = path.with_name("packed.gguf"), path.with_name("decoded.gguf")
    return write(ours, metadata, decoded | packed), write(theirs, metadata, decoded)


def tiny_mixtral(size=32):
    """Metadata and tensors, for tests that need no converter."""
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())[62:68], "ab", "<|end|>"]
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 4096,
        "llama.embedding_length": size,
        "llama.feed_forward_length": size,
        "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.expert_count": 2,
        "llama.expert_used_count": 1,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * 7 + [3],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.eos_token_id": 7,
    }
    shapes = {
        "token_embd": (len(tokens), size),
        **dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (size,)),
        **{f"blk.0.attn_{part}": (size, size) for part in ("q", "k", "v", "output")},
        "blk.0.ffn_gate_inp": (2, size),
        **{f"blk.0.ffn_{part}_exps": (2, size, size) for part in ("gate", "up", "down")},
    }
    rng = np.random.default_rng(0)
    return metadata, {f"{name}.weight": rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
