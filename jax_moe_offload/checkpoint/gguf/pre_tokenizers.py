"""How byte-level tokenizers split text into words. A GGUF gives only the rule's name, in `tokenizer.ggml.pre`."""

from typing import NamedTuple

from tokenizers import pre_tokenizers

from jax_moe_offload.checkpoint import word_patterns


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...] = ()
    nfc: bool = False
    ignore_merges: bool = False  # A word that is in the vocabulary is one token, whatever the merges would make of it.
    ranked: bool = False  # The ids are tiktoken's ranks, which imply the merges. A file need not list them.

    def build(self) -> pre_tokenizers.PreTokenizer:
        return word_patterns.byte_level_splitter(self.patterns)


PRE_TOKENIZERS = {
    "dbrx": PreTokenizer((word_patterns.GLM_WORDS,)),  # Granite 4's
    "deepseek-llm": PreTokenizer(word_patterns.DEEPSEEK_V2_SPLITS),
    "deepseek-v3": PreTokenizer(word_patterns.DEEPSEEK_V3_SPLITS),
    "glm4": PreTokenizer((word_patterns.GLM_WORDS,), ignore_merges=True),
    "gpt-2": PreTokenizer(),
    "gpt-4o": PreTokenizer((word_patterns.GPT_4O_WORDS,), ignore_merges=True),
    "joyai-llm": PreTokenizer(word_patterns.DEEPSEEK_V3_SPLITS),  # DeepSeek-V4's
    "inkling2": PreTokenizer((word_patterns.GPT_4O_WORDS,), ignore_merges=True),
    "kimi-k2": PreTokenizer((word_patterns.KIMI_WORDS,), ranked=True),
    "laguna": PreTokenizer((r"[^\n]+|\n+", word_patterns.qwen_words(r"\p{L}"))),
    "minimax-m2": PreTokenizer((word_patterns.GPT_4O_WORDS,), nfc=True),
    "olmo": PreTokenizer(nfc=True),
    "pixtral": PreTokenizer((word_patterns.TEKKEN_WORDS,), ignore_merges=True),  # Nemotron's
    "qwen2": PreTokenizer((word_patterns.qwen_words(r"\p{L}"),), nfc=True),
    "qwen35": PreTokenizer((word_patterns.qwen_words(r"\p{L}\p{M}"),), nfc=True),
    # Granite's. llama.cpp splits off digits first, as Refact does and Granite's `tokenizer.json` does not.
    "refact": PreTokenizer(),
    "tekken": PreTokenizer((word_patterns.TEKKEN_WORDS,), ignore_merges=True),
}
