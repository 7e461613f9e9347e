"""A checkpoint's chat template and sampling defaults are read and checked once, as it loads."""

import shutil

import pytest
from support.checkpoints import small_model, update_json, write_byte_tokenizer

from jax_moe_offload import CheckpointError, load

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    small_model("mixtral", num_hidden_layers=1).save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def no_weights(stage, done, total):
    raise AssertionError("it began to load the weights")


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(TEMPLATE.removesuffix("{% endfor %}"), id="cut short"),
        pytest.param("{{ messages | no_such_filter }}", id="unknown filter"),
        pytest.param("{{ no_such_function() }}", id="fails when run"),
        pytest.param("{{ 'x' * 10**9 }}", id="too large"),
        pytest.param("{{ " + "9" * 5000 + " }}", id="huge number"),
        pytest.param(7, id="no text"),
    ],
)
def test_a_damaged_template_is_refused_before_the_weights(folder, source):
    update_json(folder / "tokenizer_config.json", chat_template=source)
    with pytest.raises(CheckpointError, match=r"chat.template") as refusal:
        load(folder, progress=no_weights)
    assert str(folder) in str(refusal.value)


@pytest.mark.parametrize("key", ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"])
@pytest.mark.parametrize("value", [10**400, -(10**400), float("nan"), "1"], ids=["huge", "-huge", "nan", "text"])
def test_a_bad_sampling_default_is_refused_before_the_weights(folder, key, value):
    update_json(folder / "generation_config.json", do_sample=True, **{key: value})
    with pytest.raises(CheckpointError, match=rf"generation_config\.json.*{key}="):
        load(folder, progress=no_weights)


def test_a_huge_token_id_is_refused(folder):
    update_json(folder / "added_tokens.json", word=10**400)
    with pytest.raises(CheckpointError, match=r"added_tokens\.json.*no token has the id 1000"):
        load(folder, progress=no_weights)


@pytest.mark.parametrize("option", ["gpu_memory", "host_memory", "resident"])
@pytest.mark.parametrize("value", [10**400, "9" * 400], ids=["number", "text"])
def test_a_huge_argument_is_refused_by_name(folder, option, value):
    with pytest.raises(ValueError, match=f"{option}="):
        load(folder, progress=no_weights, **{option: value})


@pytest.mark.parametrize("otherwise", ["raise_exception('Start with the system')", "rules.missing"])
def test_a_template_that_needs_a_system_message_loads(folder, otherwise):
    needs = "{% if messages[0].role != 'system' %}{{ " + otherwise + " }}{% endif %}"
    (folder / "chat_template.jinja").write_text(needs + TEMPLATE)
    with load(folder, max_context=64) as llm:
        assert llm.tokenizer.decode(llm.prompt_ids([{"role": "system", "content": "Oh"}, *HELLO])) == "OhHi"
        with pytest.raises(ValueError, match="chat template") as refusal:
            llm.prompt_ids(HELLO)
    assert str(folder) not in str(refusal.value)  # A server's client would see it.


def test_a_model_keeps_them_when_its_folder_is_replaced(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE + "!")
    update_json(folder / "generation_config.json", do_sample=True, temperature=0.25)
    with load(folder, max_context=64) as llm:
        folder.rename(folder.with_name("moved"))
        folder.mkdir()
        (folder / "chat_template.jinja").write_text("another model's")
        assert llm.tokenizer.decode(llm.prompt_ids(HELLO)) == "Hi!"
        assert llm.chat().sampling.temperature == 0.25
