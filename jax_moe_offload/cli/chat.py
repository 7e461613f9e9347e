"""Talk to a checkpoint in its chat template. Ctrl-C ends an answer, and Ctrl-D the conversation."""

import contextlib
import re
import sys
import textwrap
from collections.abc import Iterable

from absl import flags as absl_flags
from absl.flags import FlagValues
from rich.console import Console

from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.cli import options, output, reading
from jax_moe_offload.cli.transcript import Transcript
from jax_moe_offload.conversation.efforts import NO_REASONING
from jax_moe_offload.conversation.sampling_defaults import sampling_defaults
from jax_moe_offload.conversation.template import ChatTemplate
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.generation import ContentDelta, ReasoningDelta, ReplyEvent, load

_ANSWER_TOKENS = 4096  # Old turns are dropped to leave so many for an answer, or a quarter of a smaller context.
_COMMAND = re.compile(r"/(help|reset|undo)|/(save|load)(?: +(.+))?")  # Any other line is a message.
_HELP = """\
Enter       sends the message. A pasted block is one message.
Alt-Enter   starts a new line.
Up, Down    go through earlier messages, and Ctrl-R searches them.
Ctrl-C      ends an answer.
/undo       takes back your last message and its answer.
/reset      starts afresh.
/save FILE  writes the conversation. After that, /save alone will do.
/load FILE  goes on with a saved one.
/exit       leaves, as Ctrl-D does.
/help       shows this."""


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
        ChatTemplate(checkpoint.tokenizer.folder)  # It raises if the template is missing or broken.
    temperature = sampling_defaults(checkpoint.tokenizer.folder, interactive=True).temperature

    bars = output.progress_bars()
    with bars:
        loaded = load(checkpoint, chat_template=flags.chat_template, progress=bars, **options.load_options(flags))
    with loaded as llm:
        variables = None if flags.reasoning else NO_REASONING
        sampling = {"temperature": temperature} | options.sampling_options(flags)
        transcript = Transcript(llm.chat(flags.system, template_variables=variables, **sampling))
        _note(f"{llm.plan}\nCtrl-C ends an answer, Ctrl-D leaves, and /help tells more.")
        for line in reading.chat_messages():
            if line == "/exit":
                break
            try:
                if command := _COMMAND.fullmatch(line):
                    _note(_obey(transcript, command[1] or command[2], command[3]))
                else:
                    _answer(transcript, line, llm.plan.max_context, flags, bars)
            except KeyboardInterrupt:
                _note("(interrupted)")
            except (ValueError, OSError) as error:
                if not sys.stdin.isatty() or isinstance(error, BrokenPipeError):
                    raise
                _note(str(error))
        if profile_path:
            llm.pool.save_profile(profile_path)


def _obey(transcript: Transcript, command: str, file: str | None) -> str:
    """Runs a slash command, and returns what to tell the user."""
    match command:
        case "undo":
            return f"(took back: {textwrap.shorten(transcript.undo(), 60, placeholder='...')})"
        case "reset":
            transcript.reset()
            return "(a new conversation)"
        case "save":
            return f"(saved {_turns(transcript.turns)} to {transcript.save(file)})"
        case "load":
            transcript.load(file)
            last = (f"{message['role']}: {message['content']}" for message in transcript.chat.messages[-2:])
            return "\n".join([*last, f"(loaded {_turns(transcript.turns)})"])
    return _HELP


def _turns(count: int) -> str:
    return f"{count} turn{'s' * (count != 1)}"


def _answer(
    transcript: Transcript, text: str, context: int, flags: FlagValues, bars: output.ProgressBars | output.ProgressLines
) -> None:
    if dropped := transcript.make_room(text, min(flags.max_new_tokens or _ANSWER_TOKENS, context // 4)):
        _note(f"(the context is full: dropped the oldest {_turns(dropped)}, which /save still writes)")
    with contextlib.ExitStack() as stack:
        with bars:
            stream = stack.enter_context(transcript.chat.events(text, flags.max_new_tokens))
            stream.read_prompt()
        _print_reply(event for event in stream if flags.reasoning or not isinstance(event, ReasoningDelta))
    answer = stream.result()
    cut = "" if answer.finish_reason == "stop" else f"; cut at --{answer.finish_reason}"
    used = min(answer.prompt_tokens + len(answer.token_ids), context)
    _note(
        f"({answer.prompt_tokens - answer.cached_tokens} tokens read in {answer.prompt_seconds:.2f} s,"
        f" {len(answer.token_ids)} written at {answer.tokens_per_second:.1f} tokens/s"
        f"{output.drafts_note(answer.drafted_tokens, answer.accepted_tokens)}{cut};"
        f" context {used:,} of {context:,}, {used / context:.0%})"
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
