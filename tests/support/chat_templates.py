"""A small template for each format, with the habits of the real ones that a caller has to allow for."""

from typing import NamedTuple

import tokenizers

from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.conversation.chat_formats import deepseek, dsml, gemma, harmony, inkling, kimi
from support.checkpoints import update_json, write_byte_tokenizer


class Family(NamedTuple):
    source: str
    special: tuple[str, ...]
    added: tuple[str, ...] = ()  # tokens that are not special
    reasons: bool = True
    content_beside_calls: bool = True  # Its template has a place for it.


def _template(assistant, opening="", start="{{ tools | tojson if tools }}", other="{{ m.content }}"):
    """Only the turns since the last user's keep their reasoning. `calls` are the turn's functions."""
    return (
        f"{start}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}:"
        "{% set calls = m.get('tool_calls', []) | map(attribute='function') | list %}"
        "{% set recent = 'user' not in messages[loop.index:] | map(attribute='role') %}"
        f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{other}{{% endif %}}<|eot|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant:{opening}{{% endif %}}"
    ).replace("\n", "{{ '\\n' }}")


_TURNS, _THINK, _CALL = ("<|turn|>", "<|eot|>"), ("<think>", "</think>"), ("<tool_call>", "</tool_call>")
_QWEN_TEXT = "{% if recent %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
_QWEN_GAP = "{% if m.content or not loop.first %}\n{% endif %}"

FAMILIES = {
    "qwen3": Family(
        _template(
            _QWEN_TEXT + "{% for c in calls %}" + _QWEN_GAP + "<tool_call>\n{{ c | tojson }}\n</tool_call>{% endfor %}"
        ),
        _TURNS,
        _THINK + _CALL,
    ),
    "qwen3.5": Family(
        _template(
            _QWEN_TEXT + "{% for c in calls %}" + _QWEN_GAP + "<tool_call>\n<function={{ c.name }}>\n"
            "{% for k, v in c.arguments.items() %}<parameter={{ k }}>\n"
            "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
            "</function>\n</tool_call>{% endfor %}",
            "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}",
            other="{{ raise_exception('late system') if m.role == 'system' and not loop.first else m.content }}",
        ),
        _TURNS,
        _THINK + _CALL,
    ),
    "glm": Family(
        _template(
            "\n<think>{{ m.reasoning_content if recent }}</think>{% if m.content %}\n{{ m.content }}{% endif %}"
            "{% for c in calls %}\n<tool_call>{{ c.name }}\n{% for k, v in c.arguments.items() %}"
            "<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v if v is string else v | tojson }}</arg_value>\n{% endfor %}"
            "</tool_call>{% endfor %}"
        ),
        _TURNS,
        (*_THINK, *_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "deepseek": Family(  # It shows no tools, and takes arguments as a string.
        _template(
            "<think>{{ m.reasoning_content if recent }}</think>{{ m.content }}"
            f"{{% if calls %}}{deepseek.BEGIN_CALLS}{{% for c in calls %}}{deepseek.BEGIN}"
            f"{{{{ c.name + '{deepseek.SEPARATOR}' + c.arguments }}}}{deepseek.END}{{% endfor %}}"
            f"{deepseek.END_CALLS}{{% endif %}}",
            "<think>",
            start="",
        ),
        _TURNS,
        (*_THINK, deepseek.BEGIN_CALLS, deepseek.BEGIN, deepseek.SEPARATOR, deepseek.END, deepseek.END_CALLS),
    ),
    "dsml": Family(
        _template(
            "<think>{{ m.reasoning_content if recent }}</think>{{ m.content }}{% if calls %}\n\n<@tool_calls>\n"
            '{% for c in calls %}<@invoke name="{{ c.name }}">\n{% for k, v in c.arguments.items() %}'
            '<@parameter name="{{ k }}" string="{{ (v is string) | tojson }}">{{ v if v is string else v | tojson }}'
            "</@parameter>\n{% else %}\n{% endfor %}</@invoke>\n{% endfor %}</@tool_calls>{% endif %}",
            "<think>",
        ).replace("@", dsml.TOKEN),
        _TURNS,
        (*_THINK, dsml.TOKEN),
    ),
    "kimi": Family(  # It shows ids, and no names.
        _template(
            "<think>{{ m.reasoning_content if recent }}</think>{{ m.content }}"
            f"{{% if calls %}}{kimi.BEGIN_CALLS}{{% for c in m.tool_calls %}}{kimi.BEGIN}{{{{ c.id }}}}{kimi.SEPARATOR}"
            f"{{{{ c.function.arguments | tojson }}}}{kimi.END}{{% endfor %}}{kimi.END_CALLS}{{% endif %}}",
            other="{{ m.tool_call_id ~ '=' if m.role == 'tool' }}{{ m.content }}",
        ),
        _TURNS,
        (*_THINK, *kimi.Kimi.openers, *kimi.Kimi.markers, *kimi.Kimi.closers),
    ),
    "minimax": Family(
        _template(
            _QWEN_TEXT + '{% if calls %}\n<minimax:tool_call>\n{% for c in calls %}<invoke name="{{ c.name }}">\n'
            '{% for k, v in c.arguments.items() %}<parameter name="{{ k }}">{{ v if v is string else v | tojson }}'
            "</parameter>\n{% endfor %}</invoke>\n{% endfor %}</minimax:tool_call>{% endif %}",
            "<think>\n",
        ),
        _TURNS,
        (*_THINK, "<minimax:tool_call>", "</minimax:tool_call>"),
    ),
    "gemma": Family(  # It sorts keys, writes null as None, puts content after the calls, and names a result's tool.
        _template(
            "{% if recent and m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
            "{% for c in calls %}<|tool_call>call:{{ c.name }}{{ show(c.arguments) }}<tool_call|>{% endfor %}"
            "{{ m.content }}",
            start='{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
            "{% for k, x in v | dictsort %}{{ ',' * (not loop.first) ~ k }}:{{ show(x) }}{% endfor %}}"
            "{% elif v is iterable %}[{% for x in v %}{{ ',' * (not loop.first) ~ show(x) }}{% endfor %}]"
            "{% else %}{{ v if v is none else v | tojson }}{% endif %}{% endmacro %}"
            "{% for t in tools or [] %}{{ t.function.name + show(t.function.description) }}{% endfor %}",
            other="{% for c in messages | map(attribute='tool_calls', default=[]) | sum(start=[])"
            " if c.id == m.tool_call_id %}{{ c.function.name }}={% endfor %}{{ m.content }}",
        ),
        (*_TURNS, *gemma.Gemma("").all_markers),
        content_beside_calls=False,
    ),
    "granite": Family(  # It shows no calls.
        _template("{{ m.content }}", start="{% if tools %}Use <|tool_call|> for {{ tools | tojson }}{% endif %}"),
        (*_TURNS, "<|tool_call|>"),
        reasons=False,
    ),
    "mixtral": Family(
        _template(
            "{{ m.content }}{% if calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
            "{{ raise_exception('bad id') if c.id | length != 9 else dict(c.function, id=c.id) | tojson }}"
            "{{ ']' if loop.last else ', ' }}{% endfor %}{% endif %}",
            other="{{ raise_exception('roles must alternate') if m.role == 'user' and not loop.first"
            " and loop.previtem.role == 'user' }}{{ m.tool_call_id }}{{ m.content }}",
        ),
        (*_TURNS, "[TOOL_CALLS]"),
        reasons=False,
    ),
    "mistral": Family(  # It has no key for the reasoning.
        _template(
            "{{ m.content if m.content is string }}"
            "{% for c in calls %}[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}{% endfor %}",
            start="{# [THINK][/THINK] #}{{ tools | tojson if tools }}",
        ),
        (*_TURNS, "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    "inkling": Family(  # The model writes the start of its own first message.
        "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role != 'assistant' %}"
        "<|message_user|>{{ m.role }}<|content_text|>{{ m.content }}<|end_message|>{% else %}"
        "{% if m.reasoning_content %}<|message_model|><|content_thinking|>{{ m.reasoning_content }}<|end_message|>"
        "{% endif %}{% if m.content or not m.tool_calls %}"
        "<|message_model|><|content_text|>{{ m.content }}<|end_message|>"
        "{% endif %}{% for c in m.get('tool_calls', []) | map(attribute='function') %}"
        "<|message_model|>{{ c.name }}<|content_invoke_tool_json|>"
        "{{ {'name': c.name, 'args': c.arguments} | tojson(separators=(',', ':')) }}<|end_message|>{% endfor %}"
        "<|content_model_end_sampling|>{% endif %}{% endfor %}",
        (*inkling.Inkling("").all_markers, "<|message_user|>"),
    ),
    "harmony": Family(  # It shows one call of a message.
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
        "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
        "{% else %}{% set thinking = m.thinking or m.reasoning_content %}"
        "{% if thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ thinking }}<|end|>{% endif %}"
        "<|start|>assistant{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}"
        " to=functions.{{ c.name }}<|channel|>commentary json<|message|>{{ c.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        harmony.Harmony("").all_markers,
        content_beside_calls=False,
    ),
}


def write_family(folder, name, with_tokens=True):
    """A byte tokenizer with the family's template. Without its tokens, every marker is plain text."""
    family = FAMILIES[name]
    write_byte_tokenizer(folder)
    if with_tokens:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(list(family.special))
        tokenizer.add_tokens(list(family.added))
        tokenizer.save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", chat_template=family.source)
    return Tokenizer(folder / "tokenizer.json")


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content="", reasoning="", calls=()):
    """`calls` are pairs of a name and arguments."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    calls = [{"id": f"call_{i}", "type": "function", "function": function} for i, function in enumerate(functions)]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}


def result(content, index=0):
    return {"role": "tool", "tool_call_id": f"call_{index}", "content": content}
