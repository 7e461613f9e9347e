"""Where a chat template is found, how it renders, and the limits of its sandbox. No model is needed."""

import json
import time
import tracemalloc

import pytest
import transformers
from support.checkpoints import write_byte_tokenizer

from jax_moe_offload import CheckpointError
from jax_moe_offload.checkpoint.folder import Folder
from jax_moe_offload.conversation.template import ChatTemplate


def template(folder, source, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, **config}))
    return ChatTemplate(Folder(folder))


def test_a_template_renders_as_in_transformers(tmp_path):
    source = """{{ bos_token }}{{ strftime_now("%Y") }}
    {% for message in messages %}
        {% if message.role == "system" and not verbose %}{% continue %}{% endif %}
        {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
    {% endfor %}
    {% if add_generation_prompt and tools is none %}go{% endif %}"""
    write_byte_tokenizer(tmp_path)
    ours = template(tmp_path, source, bos_token="<s>", eos_token={"content": "</s>"})
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), bos_token="<s>", eos_token="</s>", chat_template=source
    )
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "<é> & 世界"}]
    for variables in ({}, {"verbose": True}):
        expected = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables)
        assert ours.render(messages, variables) == expected


def test_a_template_is_found_in_each_of_its_places(tmp_path):
    with pytest.raises(CheckpointError, match="no chat template"):
        ChatTemplate(Folder(tmp_path))
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    assert template(tmp_path, named).render([], {}) == "named"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert template(tmp_path, "config").render([], {}) == "file"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception.__globals__['json'] }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{% include 'tokenizer_config.json' %}", "failed"),
        ("{% for %}", "not a Jinja template"),
        ("{{ raise_exception('roles must alternate') }}", "refuses this conversation: roles must alternate"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_fails_by_name(tmp_path, source, message):
    with pytest.raises(ValueError, match=message):
        template(tmp_path, source).render([{"role": "user", "content": "Hi"}], {})


def doubling(start, step):
    return f"{{% set n = namespace(x={start}) %}}{{% for _ in range(28) %}}{{% set n.x = {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for i in r %}{% for j in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set _ = f(n - 1) ~ f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for i in range(99999) %}" + "x" * 999 + "{% endfor %}",
        "{% set s %}{% for i in range(99999) %}" + "x" * 999 + "{% endfor %}{% endset %}",
        "{{ 'x' * 10**8 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x'.ljust(10**8) }}",
        "{{ 'x' | center(100000000) }}",
        "{{ '%100000000s' % 'x' }}",
        "{{ '{:>100000000}'.format('x') }}",
        "{{ ('x' * 9999).replace('x', 'y' * 9999) }}",
        "{{ range(9999) | map('string') | join('y' * 9999) }}",
        "{{ range(9999) | list | tojson(indent=9999) }}",
        doubling("'x'", "n.x ~ n.x"),
        doubling("'x'", "n.x + n.x"),
        doubling("[1]", "[n.x, n.x]"),
        doubling(3, "n.x * n.x"),
        "{{ x }}" * 20_000,
    ],
    ids=lambda source: source[-48:],
)
def test_a_template_that_runs_away_is_stopped_at_a_stated_limit(tmp_path, source):
    start = time.thread_time()
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match="the limit"):
            template(tmp_path, source).render([{"role": "user", "content": "Hi"}], {})
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    assert time.thread_time() - start < 3


def test_a_long_conversation_is_within_a_templates_limits(tmp_path):
    source = "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}"
    messages = [{"role": "user", "content": "word " * 400}] * 1000
    assert template(tmp_path, source).render(messages, {}) == f"<user>{'word ' * 400};" * 1000
