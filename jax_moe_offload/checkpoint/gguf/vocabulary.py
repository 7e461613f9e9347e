"""The tokenizer, the chat template, the stop ids and the sampling defaults in a GGUF's metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.folder import GENERATION_CONFIG, TOKENIZER_CONFIG, HeldFolder, damaged
from jax_moe_offload.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from jax_moe_offload.checkpoint.gguf.token_types import (
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    corrected_types,
    stop_texts,
)
from jax_moe_offload.checkpoint.tiktoken_file import merges_making, ranked_bpe
from jax_moe_offload.checkpoint.tokenizer import Tokenizer
from jax_moe_offload.checkpoint.tokenizer_classes import use_gemma_spaces

MAX_ADDED_CHARACTERS = 2**18
MAX_PIECE_CHARACTERS = 256  # of one SentencePiece token, every split of which is looked up
MAX_PIECES_CHARACTERS = 2**22

_PREFIX = "tokenizer.ggml."
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SPACE = "\u2581"


def read_tokenizer(metadata: Config, origin: str, vocabulary_size: int) -> Tokenizer | None:
    kind = metadata.choice(_PREFIX + "model", ("gpt2", "llama", "gemma4", "none", "no_vocab"), "none")
    if kind in ("none", "no_vocab"):
        return None
    tokens = metadata.texts(_PREFIX + "tokens")
    if not 0 < len(tokens) <= vocabulary_size:
        raise damaged(origin, f"it has {len(tokens)} tokens for an embedding of {vocabulary_size} rows")
    named_ids = {name: _token_id(metadata, key, len(tokens)) for name, key in _NAMED.items()}
    named = {name: tokens[index] for name, index in named_ids.items() if index is not None}
    template = metadata.text("tokenizer.chat_template")
    ends = [tokens[index] for index in _end_ids(metadata, vocabulary_size) if index < len(tokens)]
    types = _for_each_token(metadata, "token_type", len(tokens), NORMAL)
    types = corrected_types(tokens, types, kind, _stop_texts(metadata), [*named.values(), *ends], template or "")
    # The converter pads the list to the embedding's rows, with tokens that no text has.
    ids = {token: index for index, token in enumerate(tokens) if types[index] != UNUSED}

    if kind == "gpt2":
        backend = _byte_level(metadata, ids, origin)
    elif kind == "llama":
        backend = _sentencepiece(metadata, tokens, ids, origin)
    else:
        backend = tokenizers.Tokenizer(_listed_bpe(metadata, ids, origin, byte_fallback=True))
        use_gemma_spaces(backend)
    backend.add_tokens(_added_tokens(tokens, types, origin))
    backend.post_processor = _post_processor(metadata, named_ids, kind)
    settings = {**named, "chat_template": template}
    files = {TOKENIZER_CONFIG: json.dumps(settings), GENERATION_CONFIG: json.dumps(_sampling(metadata))}
    return Tokenizer.of(backend, HeldFolder(Path(origin), texts=files), named)


def read_stop_ids(metadata: Config, tokenizer: Tokenizer | None, vocabulary_size: int) -> frozenset[int]:
    ids = _end_ids(metadata, vocabulary_size)
    if tokenizer is not None:
        ids |= tokenizer.special_ids.intersection(map(tokenizer.token_id, _stop_texts(metadata)))
    return frozenset(ids)


def _end_ids(metadata: Config, vocabulary_size: int) -> set[int]:
    ids = (_token_id(metadata, key, vocabulary_size) for key in ("eos", "eot", "eom"))
    return {index for index in ids if index is not None}


def _stop_texts(metadata: Config) -> set[str]:
    return stop_texts(metadata.texts(_PREFIX + "tokens"), metadata.text("tokenizer.chat_template") or "")


def _token_id(metadata: Config, name: str, count: int) -> int | None:
    key = f"{_PREFIX}{name}_token_id"
    return metadata.integer(key, least=0, most=count - 1) if key in metadata else None


def _for_each_token(metadata: Config, name: str, count: int, default: float) -> list[Any]:
    if (values := metadata.value(_PREFIX + name)) is None:
        return [default] * count
    if not isinstance(values, list) or len(values) != count or isinstance(values[0], str):
        raise metadata.error(_PREFIX + name, f"a number for each of the {count} tokens")
    return values


def _listed_bpe(metadata: Config, ids: dict[str, int], origin: str, **options: Any) -> tokenizers.models.BPE:
    merges = []
    for merge in metadata.texts(_PREFIX + "merges"):
        left, _, right = merge.partition(" ")
        if left + right not in ids:  # The package would panic at some of these.
            raise damaged(origin, f"its merge {merge!r:.100} makes no token")
        merges.append((left, right))
    try:
        return tokenizers.models.BPE(ids, merges, **options)
    except Exception as error:  # The package raises nothing narrower.
        raise damaged(origin, f"its merges do not fit its tokens ({error!s:.200})") from error


def _byte_level(metadata: Config, ids: dict[str, int], origin: str) -> tokenizers.Tokenizer:
    rule = PRE_TOKENIZERS[metadata.choice(_PREFIX + "pre", tuple(PRE_TOKENIZERS))]
    if rule.ranked:
        backend = tokenizers.Tokenizer(ranked_bpe(ids, origin))
    else:
        backend = tokenizers.Tokenizer(_listed_bpe(metadata, ids, origin, ignore_merges=rule.ignore_merges))
    if metadata.flag(_PREFIX + "normalizer.nfc", rule.nfc):
        backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer, backend.decoder = rule.build(), decoders.ByteLevel()
    return backend


def _sentencepiece(metadata: Config, tokens: list[str], ids: dict[str, int], origin: str) -> tokenizers.Tokenizer:
    """SentencePiece joins the pair that makes the token with the best score, so a token's splits are its merges."""
    if max(map(len, tokens)) > MAX_PIECE_CHARACTERS or sum(map(len, tokens)) > MAX_PIECES_CHARACTERS:
        limits = f"{MAX_PIECE_CHARACTERS} characters each and {MAX_PIECES_CHARACTERS:,} in all"
        raise damaged(origin, f"its tokens are past the limits of {limits}")
    scores = _for_each_token(metadata, "scores", len(tokens), 0.0)
    merges = merges_making(sorted(ids, key=lambda token: -scores[ids[token]]), ids)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    has_prefix = metadata.flag(_PREFIX + "add_space_prefix", True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first" if has_prefix else "never", split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(has_prefix))])
    return backend


def _added_tokens(tokens: list[str], types: list[int], origin: str) -> list[AddedToken]:
    """Those that are found in a text before it is split into words."""
    added = {token: kind for token, kind in zip(tokens, types, strict=True) if UNKNOWN <= kind <= USER_DEFINED}
    if (size := sum(map(len, added))) > MAX_ADDED_CHARACTERS:
        raise damaged(origin, f"its added tokens have {size:,} characters, and the limit is {MAX_ADDED_CHARACTERS:,}")
    return [AddedToken(token, normalized=False, special=kind != USER_DEFINED) for token, kind in added.items()]


def _post_processor(
    metadata: Config, named_ids: Mapping[str, int | None], kind: str
) -> tokenizers.processors.TemplateProcessing:
    """Puts the start and the end token around a text, where the metadata asks for them."""
    wanted = {
        # The first files of Gemma 4 deny the start token, which the model needs. llama.cpp overrules them too.
        "bos_token": kind == "gemma4" or metadata.flag(_PREFIX + "add_bos_token", kind == "llama"),
        "eos_token": metadata.flag(_PREFIX + "add_eos_token"),
    }
    added = [name for name in wanted if wanted[name] and named_ids[name] is not None]
    template = [piece for piece in ("bos_token", "$A", "eos_token") if piece in ("$A", *added)]
    return tokenizers.processors.TemplateProcessing(
        template, special_tokens=[(name, named_ids[name]) for name in added]
    )


def _sampling(metadata: Config) -> dict[str, Any]:
    """As `generation_config.json` has them. The converter drops `do_sample`, which all but a penalty imply."""
    values = {name: metadata.value(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    given = {name: value for name, value in values.items() if value is not None}
    config = given | {"do_sample": True} if given else {}
    penalty, window = (metadata.value(f"general.sampling.penalty_{key}") for key in ("repeat", "last_n"))
    return config if penalty is None or window == 0 else config | {"repetition_penalty": penalty}
