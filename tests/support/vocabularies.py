"""Texts that tell tokenizers apart, and small vocabularies that are trained on them."""

import base64
import random

import tokenizers
from tokenizers import decoders, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support.checkpoints import update_json

HARD_TEXTS = [
    "",
    " ",
    "  Hello,  World! I'VE we'Ll don't camelCaseHTTPServer a/b//\n/c #include $x_y",
    "1 22   333\t4444 55555.666666 x²½ ٣٤٥٦\n\n  7",
    "e\u0301 é \u212b ﬁ हिन्दी ไทยที่ កាន់តែ Ελλάς НЕЩО ǅ",
    "我想在apple工作1314151天～ひらがなカタカナー、한국어。",  # noqa: RUF001
    "🚀😶\u200d🌫️ 🦙🦙\x00\x7f\u00a0\u3000\ufffd▁",
    "def f():\r\n\treturn [\n        1,\n    ]  \n \n\n\n   ",
    "A中文b 漢々〇、字 X中 \u2e80\U00020000z 中's",
]
# `pat_str` of the published tokenization_kimi.py
KIMI_PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def train_byte_level():
    """Trained on whole texts, its merges cross every boundary of words, so any other split shows."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trained.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator(HARD_TEXTS, trainer)
    return trained


def spelled(token):
    return token.decode("latin-1").translate(bytes_to_unicode())


def write_tiktoken(folder, shuffled=False):
    """Kimi's files. Returns the ranks and the ids of the special tokens."""
    texts = [text.encode() for text in HARD_TEXTS]
    pieces = {text[start : start + size] for text in texts for start in range(len(text)) for size in (2, 3, 4, 6, 13)}
    tokens = sorted(pieces | {bytes([byte]) for byte in range(256)}, key=lambda token: (len(token), token))
    if shuffled:
        random.Random(0).shuffle(tokens)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), ranks[t]) for t in tokens))
    offsets = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "[EOT]": 9, "<think>": 22}
    names = {len(ranks) + offset: name for name, offset in offsets.items()}
    declared = {id_: {"content": name, "special": name != "<think>", "lstrip": True} for id_, name in names.items()}
    settings = dict(tokenizer_class="TikTokenTokenizer", bos_token="[BOS]", eos_token="[EOS]")
    settings |= dict(added_tokens_decoder=declared, chat_template="{{ bos_token }}")
    update_json(folder / "tokenizer_config.json", **settings)
    return ranks, {names.get(id_, f"<|reserved_token_{id_}|>"): id_ for id_ in range(len(ranks), len(ranks) + 256)}


def write_byte_fallback(folder, special=("<s>", "</s>")):
    """Mixtral's kind: pieces for letters, a space before any text, and a token for each byte of anything else."""
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁a", *"▁abc[]"]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
