"""Which of a GGUF's tokens are markers, and which end an answer, even if the file's types are wrong.

Some exporters write a fine-tune's markers as normal tokens, which a prompt would then spell in pieces.
"""

import re
from collections.abc import Collection

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5

# The converter keeps one of a model's stop ids. As in llama.cpp, the others are known by their text.
_STOPS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "</s>"),
    *("<|return|>", "<|call|>"),  # gpt-oss
    *("[EOS]", "[EOT]"),  # Kimi
    *("<eos>", "<turn|>", "<end_of_turn>", "<|tool_response>"),  # Gemma
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
    "[e~[",  # MiniMax
)
_GLM_STOPS = "<|user|>", "<|observation|>"  # Its template has no end of turn.
# These are special in Gemma's own tokenizer. The converter makes them plain, so that llama.cpp's chat parser sees them.
_GEMMA_MARKERS = frozenset(
    ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
)
_MARKER = re.compile(r"<[^<>\s]{1,64}>|\[/?g?[A-Z_]{3,64}\]|\]~!?b[\[\]]")  # The last are MiniMax's.
_PLAIN_TAGS = frozenset(
    f"<{slash}{tag}>"
    for tag in ("think", "tool_call", "tool_response", "arg_key", "arg_value", "minimax:tool_call")
    for slash in ("", "/")
)


def stop_texts(tokens: Collection[str], template: str) -> set[str]:
    """The texts that end an answer if they are special tokens."""
    stops = {*_STOPS, *(_GLM_STOPS if "[gMASK]" in template else ())}
    if "<|return|>" in tokens:  # In gpt-oss's format, it ends only one message of a turn.
        stops.remove("<|end|>")
    return stops


def corrected_types(
    tokens: list[str], types: list[int], kind: str, stops: set[str], named: Collection[str], template: str
) -> list[int]:
    """`kind` is the tokenizer's model, and `named` has the tokens that the metadata gives a role, such as its start."""
    in_template = set(_MARKER.findall(template))
    # In Qwen's and Gemma's vocabularies, "</s>" is a piece of HTML.
    always = stops if kind == "llama" or "</s>" in in_template else stops - {"</s>"}
    always = always | (_GEMMA_MARKERS if kind == "gemma4" else frozenset())
    # Any other tag in a template may be prose, such as `<code>`, for which a vocabulary has a normal token.
    barred = {marker for marker in in_template if re.search(r"[|\uff5c]|^[\[\]]", marker)}
    mistyped = dict.fromkeys(in_template & _PLAIN_TAGS, USER_DEFINED)
    mistyped |= dict.fromkeys((*barred, *filter(_MARKER.fullmatch, named)), CONTROL)
    return [
        CONTROL if token in always else mistyped.get(token, usual) if usual in (NORMAL, UNUSED) else usual
        for token, usual in zip(tokens, types, strict=True)
    ]
