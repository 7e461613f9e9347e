"""How a checkpoint wants to be talked to: its chat template and its sampling defaults."""

import dataclasses
import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser

from jax_moe_offload.checkpoint.folder import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    MAX_JSON_BYTES,
    TOKENIZER_CONFIG,
    Folder,
    damaged,
    read_text,
)
from jax_moe_offload.checkpoint.special_tokens import DeclaredTokens
from jax_moe_offload.conversation import sandbox
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.errors import CheckpointError

MOST_SOURCE_CHARACTERS = 2**17


class ChatTemplate:
    """A template is a stranger's code, so it runs in a sandbox. Its dialect is that of transformers."""

    def __init__(self, folder: Folder, named_tokens: Mapping[str, str] | None = None) -> None:
        """`named_tokens` are the tokenizer's. By default they are those that the folder's files declare."""
        if named_tokens is None:
            named_tokens = {name: token.content for name, token in DeclaredTokens.read(folder, {}, {}).named.items()}
        environment = sandbox.Sandbox(
            {"tojson": _to_json},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        # The clock stands still, or a conversation would stop being a continuation of its cache.
        functions = {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        self._variables = {"tools": None, "documents": None} | dict(named_tokens) | functions
        self._origin = f"the chat template in {folder.path}"
        self.source = source = _source(folder, folder.read_optional_json(TOKENIZER_CONFIG))
        if len(source) > MOST_SOURCE_CHARACTERS:
            raise CheckpointError(
                f"{self._origin} has {len(source):,} characters, and the limit is {MOST_SOURCE_CHARACTERS:,};"
                " correct it, or use generate"
            )
        try:
            with sandbox.limited(source):
                self._template = environment.load(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise damaged(self._origin, f"it is not a Jinja template ({error})") from error

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], opening: bool = True) -> str:
        """The conversation so far, and the `opening` of the assistant's next turn."""
        try:
            with sandbox.limited([messages, variables], len(messages)):
                return self._template.render(
                    {**self._variables, **variables}, messages=messages, add_generation_prompt=opening
                )
        except sandbox.LimitError as error:
            raise CheckpointError(f"{self._origin} was stopped: {error}; correct it, or use generate") from None
        except _Refusal as refusal:
            raise ValueError(f"the chat template refuses this conversation: {refusal}") from None
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise CheckpointError(
                f"{self._origin} failed ({type(error).__name__}: {error}); correct it, or use generate"
            ) from error


def sampling_defaults(folder: Folder) -> Sampling:
    """As transformers reads `generation_config.json`: greedy without `do_sample`, and a top-k of 50 unless given."""
    name = GENERATION_CONFIG if folder.has(GENERATION_CONFIG) else CONFIG  # Older checkpoints keep them there.
    config = folder.read_optional_json(name)
    try:
        if config.get("do_sample") not in (None, False, True):
            raise ValueError(f"do_sample={config['do_sample']!r:.40} is not valid; give true or false, without quotes")
        sampling = Sampling(
            1.0 if config.get("temperature") is None else config["temperature"],
            config.get("top_k", 50),
            config.get("top_p"),
        )
    except ValueError as error:
        raise CheckpointError(f"{folder.path / name} cannot be used: {error}") from error
    return sampling if config.get("do_sample") else dataclasses.replace(sampling, temperature=0.0)


def _source(folder: Folder, config: dict[str, Any]) -> str:
    if folder.has(CHAT_TEMPLATE):
        return read_text(folder.path / CHAT_TEMPLATE, MAX_JSON_BYTES)
    found = config.get("chat_template")
    for candidate in found if isinstance(found, list) else [found]:
        match candidate:
            case str(source) | {"name": "default", "template": str(source)} | {"default": str(source)}:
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
