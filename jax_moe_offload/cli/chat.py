"""Talk to a checkpoint in its chat template. Ctrl-C ends an answer, and Ctrl-D the conversation."""

import contextlib
import sys
from collections.abc import Iterator

from absl import flags as absl_flags
from absl.flags import FlagValues

from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.cli import options, output, reading
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.generation import Chat, load
from jax_moe_offload.generation.template import ChatTemplate

_RESET = "/reset"


def define_flags(flags: FlagValues) -> None:
    options.define_load_flags(flags)
    absl_flags.DEFINE_string("system", None, "The system message. By default, the template's.", flag_values=flags)
    options.define_save_profile_flag(flags)
    options.define_sampling_flags(flags, 1024, "0 is greedy. By default, sampling follows the checkpoint.")


def run(flags: FlagValues) -> None:
    # Whatever can be refused without the weights is refused before they load.
    options.claim_gpu_memory()
    Sampling(**options.sampling_options(flags))
    profile_path = output.output_path("save_profile", flags.save_profile) if flags.save_profile else None
    checkpoint = Checkpoint.open(options.model(flags), flags.revision)
    if checkpoint.tokenizer is None:
        raise ValueError(f"--model={flags.model} has no tokenizer.json, so it cannot chat; use generate --token_ids")
    ChatTemplate(checkpoint.tokenizer.folder)

    bars = output.progress_bars()
    with bars:
        llm = load(checkpoint, progress=bars, **options.load_options(flags))
    with llm:
        chat = llm.chat(flags.system, **options.sampling_options(flags))
        opening = list(chat.messages)
        _note(f"{llm.plan}\nCtrl-C ends an answer, {_RESET} starts afresh, and Ctrl-D leaves.")
        for line in _lines():
            if line == _RESET:
                chat.messages[:] = opening
                continue
            try:
                _answer(chat, line, flags.max_new_tokens, bars)
            except KeyboardInterrupt:
                _note("(interrupted)")
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                _note(f"{error}; {_RESET} starts afresh")
        if profile_path:
            llm.pool.save_profile(profile_path)


def _lines() -> Iterator[str]:
    terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` editing and a history.)
    while True:
        try:
            line = reading.read_line("> " if terminal else "")
        except EOFError:
            print(end="\n" * terminal)
            return
        except KeyboardInterrupt:
            if not terminal:
                raise
            _note("\n(Ctrl-D leaves)")
            continue
        if line:
            yield line


def _answer(chat: Chat, text: str, max_new_tokens: int, bars: output.ProgressBars | output.ProgressLines) -> None:
    with contextlib.ExitStack() as stack:
        with bars:
            stream = stack.enter_context(chat.stream(text, max_new_tokens))
            stream.read_prompt()
        output.print_stream(stream)
    answer = stream.result()
    cut = "" if answer.finish_reason == "stop" else f"; cut at --{answer.finish_reason}"
    _note(
        f"({answer.prompt_tokens - answer.cached_tokens} tokens read in {answer.prompt_seconds:.2f} s,"
        f" {len(answer.token_ids)} written at {answer.tokens_per_second:.1f} tokens/s{cut})"
    )


def _note(text: str) -> None:
    print(output.printable(text), file=sys.stderr, flush=True)
