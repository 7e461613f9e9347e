"""How a checkpoint wants to be talked to: its chat template and its sampling defaults."""

import dataclasses
import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from jax_moe_offload.checkpoint.folder import CHAT_TEMPLATE, MAX_JSON_BYTES, Folder, damaged, read_text
from jax_moe_offload.checkpoint.tokenizer import special_tokens
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.errors import CheckpointError


class ChatTemplate:
    """A template is a stranger's code, so it runs in Jinja's sandbox. Its dialect is that of transformers."""

    def __init__(self, folder: Folder) -> None:
        config = folder.read_optional_json("tokenizer_config.json")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        # The clock stands still, or a conversation would stop being a continuation of its cache.
        functions = {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        self._variables = {"tools": None, "documents": None} | special_tokens(config) | functions
        self._origin = f"the chat template in {folder.path}"
        try:
            self._template = environment.from_string(_source(folder, config))
        except (jinja2.TemplateError, RecursionError) as error:
            raise damaged(self._origin, f"it is not a Jinja template ({error})") from error

    def render(self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any]) -> str:
        """The conversation so far, and the opening of the assistant's next turn."""
        try:
            return self._template.render(
                {**self._variables, **variables}, messages=messages, add_generation_prompt=True
            )
        except _Refusal as refusal:
            raise ValueError(f"the chat template refuses this conversation: {refusal}") from None
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise CheckpointError(
                f"{self._origin} failed ({type(error).__name__}: {error}); correct it, or use generate"
            ) from error


def sampling_defaults(folder: Folder) -> Sampling:
    """As transformers reads `generation_config.json`: greedy without `do_sample`, and a top-k of 50 unless given."""
    config = folder.read_optional_json("generation_config.json")
    try:
        sampling = Sampling(
            1.0 if config.get("temperature") is None else config["temperature"],
            config.get("top_k", 50) or None,
            config.get("top_p"),
        )
    except ValueError as error:
        raise CheckpointError(f"{folder.path / 'generation_config.json'} cannot be used: {error}") from error
    return sampling if config.get("do_sample") else dataclasses.replace(sampling, temperature=0.0)


def _source(folder: Folder, config: dict[str, Any]) -> str:
    if folder.has(CHAT_TEMPLATE):
        return read_text(folder.path / CHAT_TEMPLATE, MAX_JSON_BYTES)
    found = config.get("chat_template")
    for candidate in found if isinstance(found, list) else [found]:
        match candidate:
            case str(source) | {"name": "default", "template": str(source)}:
                return source
    raise CheckpointError(f"{folder.path} has no chat template; use an instruct model, or generate instead of chat")


class _Refusal(Exception):
    pass


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
