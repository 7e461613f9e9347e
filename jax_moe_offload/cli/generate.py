"""Continue a prompt with a checkpoint, and print the text as it comes."""

import contextlib
import dataclasses
import sys
import warnings

from absl import flags as absl_flags
from absl.flags import FlagValues

from jax_moe_offload.cli import options, output, reading
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.generation import LLM, Generation, load
from jax_moe_offload.placement.recorder import TraceRecorder

_ONE_PROMPT = 'give one of --prompt="some text", --prompt_file=prompt.txt and --token_ids=5,17,2, or pipe the text in'


def define_flags(flags: FlagValues) -> None:
    string = absl_flags.DEFINE_string
    string("prompt", None, "The text to continue. No chat template is applied.", flag_values=flags)
    string("prompt_file", None, "A UTF-8 file that holds the prompt, or - for stdin.", flag_values=flags)
    string("token_ids", None, "A prompt as ids, such as 5,17,2. The answer is printed as ids too.", flag_values=flags)
    string("record_trace", None, "Write the routers' choices to this .npz file, for simulate.", flag_values=flags)
    options.define_save_profile_flag(flags)
    options.define_load_flags(flags)
    options.define_sampling_flags(flags, 64, "0, the default, is greedy.")


def run(flags: FlagValues) -> None:
    # Whatever can be refused without the model is refused before it loads.
    options.claim_gpu_memory()
    model = options.model_with_weights(flags)
    prompt, sampling = _prompt(flags), Sampling(**options.sampling_options(flags))
    if flags.record_trace and (flags.devices or 1) > 1:
        raise ValueError("--record_trace needs whole calls, and each device logs only its own; leave --devices out")
    trace_path = output.output_path("record_trace", flags.record_trace) if flags.record_trace else None
    profile_path = output.output_path("save_profile", flags.save_profile) if flags.save_profile else None

    with contextlib.ExitStack() as stack:
        with output.progress_bars() as progress:
            llm = stack.enter_context(
                load(model, revision=flags.revision, progress=progress, **options.load_options(flags))
            )
            stream = llm.stream(prompt, flags.max_new_tokens, **dataclasses.asdict(sampling))
            recorder = _record(llm, stream.prompt_tokens) if trace_path else None
            stream.read_prompt()
        if isinstance(prompt, str):
            output.print_stream(stream)
        else:
            print(*stream.result().token_ids, sep=",", flush=True)
        _print_summary(llm, stream.result())
        if recorder and trace_path:
            recorder.save(trace_path)
        if profile_path:
            llm.pool.save_profile(profile_path)


def _prompt(flags: FlagValues) -> str | list[int]:
    """With no flag for it, the prompt is what is piped in."""
    given = sum(map(bool, (flags.prompt, flags.prompt_file, flags.token_ids)))
    if given > 1 or (not given and (flags.prompt is not None or sys.stdin is None or sys.stdin.isatty())):
        raise ValueError(_ONE_PROMPT)
    if flags.token_ids:
        return _token_ids(flags.token_ids)
    try:
        text = flags.prompt or reading.read_prompt(flags.prompt_file or "-")
    except OSError as error:
        raise ValueError(f"stdin cannot be read; {_ONE_PROMPT}") from error
    if not text:
        raise ValueError(f"the prompt is empty; {_ONE_PROMPT}")
    return text


def _token_ids(text: str) -> list[int]:
    try:
        return [int(token) for token in text.split(",")]
    except ValueError:
        raise ValueError(f"--token_ids={text} must be whole numbers with commas between them") from None


def _record(llm: LLM, prompt_tokens: int) -> TraceRecorder:
    recorder = TraceRecorder(llm.pool.layers - llm.pool.draft_layers, llm.pool.shape.experts)
    recorder.begin_request(prompt_tokens)
    llm.pool.observers.append(recorder)
    return recorder


def _print_summary(llm: LLM, answer: Generation) -> None:
    stats = llm.pool.stats()
    if answer.finish_reason == "max_context":
        warnings.warn(f"the answer was cut at --max_context={llm.plan.max_context}; raise it for more", stacklevel=1)
    print(
        f"{llm.plan}\nprompt of {answer.prompt_tokens} tokens in {answer.prompt_seconds:.2f} s;"
        f" {len(answer.token_ids)} new tokens at {answer.tokens_per_second:.1f} tokens/s"
        f"{output.drafts_note(answer.drafted_tokens, answer.accepted_tokens)};"
        f" hit rate {stats.hit_rate:.1%}; {stats.swaps} swaps",
        file=sys.stderr,
    )
