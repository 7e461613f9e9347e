"""Talk to a checkpoint in its chat template. Ctrl-C ends an answer, and Ctrl-D the conversation."""

import contextlib
import sys
from collections.abc import Iterable

from absl import flags as absl_flags
from absl.flags import FlagValues
from rich.console import Console

from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.cli import options, output, reading
from jax_moe_offload.conversation.efforts import NO_REASONING
from jax_moe_offload.conversation.sampling_defaults import sampling_defaults
from jax_moe_offload.conversation.template import ChatTemplate
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.generation import Chat, ContentDelta, ReasoningDelta, ReplyEvent, load

_RESET, _HELP = "/reset", "/help"
_KEYS = f"""\
Enter      sends the message. A pasted block is one message.
Alt-Enter  starts a new line.
Up, Down   go through earlier messages, and Ctrl-R searches them.
Ctrl-C     ends an answer.
Ctrl-D     leaves.
{_RESET}     starts afresh.
{_HELP}      shows this."""


def define_flags(flags: FlagValues) -> None:
    options.define_load_flags(flags)
    absl_flags.DEFINE_string("system", None, "The system message. By default, the template's.", flag_values=flags)
    options.define_save_profile_flag(flags)
    options.define_conversation_flags(flags)


def run(flags: FlagValues) -> None:
    # Whatever can be refused without the weights is refused before they load.
    options.claim_gpu_memory()
    Sampling(**options.sampling_options(flags))
    profile_path = output.output_path("save_profile", flags.save_profile) if flags.save_profile else None
    checkpoint = Checkpoint.open(options.model_with_weights(flags), flags.revision)
    if checkpoint.tokenizer is None:
        raise ValueError(f"--model={flags.model} has no tokenizer.json, so it cannot chat; use generate --token_ids")
    if flags.chat_template is None:
        ChatTemplate(checkpoint.tokenizer.folder)
    temperature = sampling_defaults(checkpoint.tokenizer.folder, interactive=True).temperature

    bars = output.progress_bars()
    with bars:
        llm = load(checkpoint, chat_template=flags.chat_template, progress=bars, **options.load_options(flags))
    with llm:
        variables = None if flags.reasoning else NO_REASONING
        sampling = {"temperature": temperature} | options.sampling_options(flags)
        chat = llm.chat(flags.system, template_variables=variables, **sampling)
        opening = list(chat.messages)
        _note(f"{llm.plan}\nCtrl-C ends an answer, Ctrl-D leaves, and {_HELP} tells more.")
        for line in reading.chat_messages():
            if line == _HELP:
                _note(_KEYS)
                continue
            if line == _RESET:
                chat.messages[:] = opening
                continue
            try:
                _answer(chat, line, flags, bars)
            except KeyboardInterrupt:
                _note("(interrupted)")
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                _note(f"{error}; {_RESET} starts afresh")
        if profile_path:
            llm.pool.save_profile(profile_path)


def _answer(chat: Chat, text: str, flags: FlagValues, bars: output.ProgressBars | output.ProgressLines) -> None:
    with contextlib.ExitStack() as stack:
        with bars:
            stream = stack.enter_context(chat.events(text, flags.max_new_tokens))
            stream.read_prompt()
        _print_reply(event for event in stream if flags.reasoning or not isinstance(event, ReasoningDelta))
    answer = stream.result()
    cut = "" if answer.finish_reason == "stop" else f"; cut at --{answer.finish_reason}"
    _note(
        f"({answer.prompt_tokens - answer.cached_tokens} tokens read in {answer.prompt_seconds:.2f} s,"
        f" {len(answer.token_ids)} written at {answer.tokens_per_second:.1f} tokens/s{cut})"
    )


def _print_reply(events: Iterable[ReplyEvent]) -> None:
    """The content goes to stdout. The reasoning goes to stderr, where a terminal shows it dim."""
    console, is_reasoning = Console(stderr=True), False
    try:
        for event in events:
            if isinstance(event, ReasoningDelta):
                console.out(output.printable(event.text), style="dim", end="", highlight=False)
                is_reasoning = True
            elif isinstance(event, ContentDelta):
                if is_reasoning:
                    console.out("\n")
                print(output.printable(event.text), end="", flush=True)
                is_reasoning = False
    finally:
        print(file=sys.stderr if is_reasoning else sys.stdout, flush=True)


def _note(text: str) -> None:
    print(output.printable(text), file=sys.stderr, flush=True)
