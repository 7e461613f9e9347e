"""GGUF files made or changed with the `gguf` package, whose dequantisers are the reference."""

import itertools

import gguf
import numpy as np
import tokenizers

TYPES = gguf.GGMLQuantizationType
# Where a block has its float16 scales.
_SCALES = {
    **dict.fromkeys(("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"), slice(0, 2)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(0, 4)),
    **dict.fromkeys(("Q3_K", "Q6_K"), slice(-2, None)),
    "Q2_K": slice(-4, None),
}
QUANTISED = (*_SCALES, "MXFP4")


def write(path, metadata, tensors, **options):
    """A tensor is an array of floats, or the name of a type and its blocks. `options` are those of `GGUFWriter`."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            items = gguf.GGUFValueType.UINT64 if key.endswith("multipliers") else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), items)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=TYPES[tensor[0]])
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
    if kind == "MXFP4":
        return gguf.quantize(like, TYPES[kind])
    weights, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    blocks = rng.integers(256, size=(like.size // weights, size), dtype=np.uint8)
    scales = blocks[:, _SCALES[kind]].view(np.float16)
    scales[:] = rng.choice([-1, -0.75, 0.75, 1], size=scales.shape)
    scales *= like.std() / gguf.dequantize(blocks, TYPES[kind]).std()
    return blocks.reshape(*like.shape[:-1], -1)


def quantised_twins(path, kinds):
    """A copy of a file of F32 whose matrices take `kinds` in turn, and an F32 file of what that copy stands for."""
    (metadata, decoded), rng, turns = read(path), np.random.default_rng(0), itertools.cycle(kinds)
    packed = {}
    for name, like in decoded.items():
        if name.endswith(".weight") and like.ndim > 1 and like.shape[-1] % 32 == 0 and "gate_inp" not in name:
            kind = next(kind for kind in turns if like.shape[-1] % gguf.GGML_QUANT_SIZES[TYPES[kind]][0] == 0)
            packed[name] = kind, random_blocks(kind, like, rng)
            decoded[name] = gguf.dequantize(packed[name][1], TYPES[kind])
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
