"""A checkpoint's chat template."""

import copy
import datetime
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser

from jax_moe_offload.checkpoint.folder import (
    CHAT_TEMPLATE,
    TOKENIZER_CONFIG,
    Folder,
    HeldFolder,
    damaged,
    expanded,
)
from jax_moe_offload.checkpoint.special_tokens import DeclaredTokens
from jax_moe_offload.checkpoint.tokenizer import Tokenizer
from jax_moe_offload.conversation import sandbox
from jax_moe_offload.conversation.sampling_defaults import sampling_defaults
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
        origin = f"the chat template in {folder.path}"
        if (source := template_source(folder)) is None:
            raise CheckpointError(
                "the model has no chat template; use an instruct model, give chat_template, or generate instead of chat"
            )
        self.source = source
        if len(source) > MOST_SOURCE_CHARACTERS:
            raise CheckpointError(
                f"{origin} has {len(source):,} characters, and the limit is {MOST_SOURCE_CHARACTERS:,}; correct it"
            )
        try:
            with sandbox.limited(source):
                self._template = environment.load(source)
        except (jinja2.TemplateError, sandbox.LimitError, RecursionError, SyntaxError, ValueError) as error:
            raise damaged(origin, f"it is not a Jinja template ({error})") from error

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], opening: bool = True) -> str:
        """The conversation so far, and the `opening` of the assistant's next turn.

        Its errors name no path, since a server passes them on to its clients.
        """
        try:
            with sandbox.limited([messages, variables], len(messages)):
                return self._template.render(
                    {**self._variables, **variables}, messages=messages, add_generation_prompt=opening
                )
        except sandbox.LimitError as error:
            raise CheckpointError(f"the chat template was stopped: {error}; correct it") from None
        except _Refusal as refusal:
            raise ValueError(f"the chat template refuses this conversation: {refusal}") from None
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise CheckpointError(f"the chat template failed ({type(error).__name__}: {error}); correct it") from error


def template_source(folder: Folder) -> str | None:
    """None for a checkpoint without a template, as most base models are."""
    if folder.has(CHAT_TEMPLATE):
        return folder.read_text(CHAT_TEMPLATE)
    found = folder.read_optional_json(TOKENIZER_CONFIG).get("chat_template")
    if not isinstance(found, str | list | dict | None):
        raise damaged(folder.path / TOKENIZER_CONFIG, f"its chat_template is {found!r:.40}, which is no template")
    for candidate in found if isinstance(found, list) else [found]:
        match candidate:
            case str(source) | {"name": "default", "template": str(source)} | {"default": str(source)}:
                return source
    return None


def read_template(path: str | os.PathLike[str]) -> str:
    """The source in a user's own file, once it is known to compile."""
    file = expanded(path)
    if not os.path.isfile(file):
        raise ValueError(f"chat_template={str(path)!r:.200} is not a file; give the path of a Jinja template")
    source = Folder(file.parent).read_text(file.name)
    return ChatTemplate(HeldFolder(file, texts={CHAT_TEMPLATE: source}), {}).source


def with_template(tokenizer: Tokenizer, source: str) -> Tokenizer:
    """A copy whose conversations use this template."""
    changed, folder = copy.copy(tokenizer), tokenizer.folder
    changed.folder = HeldFolder(folder.path, texts={**folder.texts, CHAT_TEMPLATE: source})
    return changed


def check_conversation_files(tokenizer: Tokenizer) -> None:
    """Refuses sampling defaults or a template that would fail every request, so that no request takes the blame."""
    folder = tokenizer.folder
    sampling_defaults(folder)
    if template_source(folder) is None:
        return
    template = ChatTemplate(folder, tokenizer.named_tokens)
    question, failures = {"role": "user", "content": "Hello"}, []
    for messages in ([question], [{"role": "system", "content": "Be brief."}, question]):
        try:
            template.render(messages, {})
        except CheckpointError as error:
            failures.append(error)
        except ValueError:  # It runs, and has rules of its own.
            return
        else:
            return
    raise CheckpointError(f"{folder.path} cannot be loaded: {failures[0]}") from failures[0]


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
