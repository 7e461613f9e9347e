"""How each family writes reasoning and tool calls: a parser for its answers, and a grammar that enforces them."""

from jax_moe_offload.conversation.chat_formats.base import ChatFormat
from jax_moe_offload.conversation.chat_formats.deepseek import SEPARATOR, DeepSeek
from jax_moe_offload.conversation.chat_formats.dsml import TOKEN, Dsml
from jax_moe_offload.conversation.chat_formats.gemma import Gemma
from jax_moe_offload.conversation.chat_formats.glm import Glm, Laguna
from jax_moe_offload.conversation.chat_formats.harmony import CHANNEL, Harmony
from jax_moe_offload.conversation.chat_formats.inkling import CALL, Inkling
from jax_moe_offload.conversation.chat_formats.json_calls import Granite, Mixtral, Qwen3
from jax_moe_offload.conversation.chat_formats.kimi import Kimi
from jax_moe_offload.conversation.chat_formats.mistral import ARGUMENTS, Mistral
from jax_moe_offload.conversation.chat_formats.tagged_calls import MiMo, MiniMax, QwenXml

# The first whose texts are all in a template is its format.
_SIGNATURES: list[tuple[tuple[str, ...], type[ChatFormat]]] = [
    ((CHANNEL,), Harmony),
    (Gemma.openers, Gemma),
    (Kimi.openers[:1], Kimi),
    (MiniMax.openers, MiniMax),
    ((TOKEN, "tool_calls>"), Dsml),
    ((CALL,), Inkling),
    (("<arg_key>", *Laguna.stop_markers), Laguna),
    (("<arg_key>",), Glm),
    (("<function=", "<parameter=example_parameter_1>value_1</parameter>"), MiMo),
    (("<function=", "<parameter="), QwenXml),
    ((SEPARATOR, "```json"), ChatFormat),  # DeepSeek-V3 and R1 have V3.1's tokens, and write other calls with them.
    ((SEPARATOR,), DeepSeek),
    ((*Mistral.openers, ARGUMENTS), Mistral),
    (("[TOOL_CALLS]",), Mixtral),
    (("<|tool_call|>",), Granite),
    (("<tool_call>",), Qwen3),
]


def format_of(template_source: str) -> ChatFormat:
    """The template decides, and not the architecture, since a fine-tune may bring another format."""
    matching = (kind for texts, kind in _SIGNATURES if all(text in template_source for text in texts))
    return next(matching, ChatFormat)(template_source)
