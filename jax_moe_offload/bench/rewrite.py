"""Times a real model with drafts and without: as it rewrites a source file with one change, and as it writes prose.

python -m jax_moe_offload.bench.rewrite --model=ibm-granite/granite-3.1-1b-a400m-instruct
"""

import collections
import functools
import inspect
import statistics
from collections.abc import Sequence

from absl import app, flags, logging

from jax_moe_offload import sizes
from jax_moe_offload.generation import load
from jax_moe_offload.streams import Generation

MODEL = flags.DEFINE_string("model", "ibm-granite/granite-3.1-1b-a400m-instruct", "A checkpoint with a chat template.")
TOKENS = flags.DEFINE_integer("tokens", 400, "The most tokens of an answer.", lower_bound=2)
REPEATS = flags.DEFINE_integer("repeats", 3, "Runs of each task, whose median is given.", lower_bound=1)
RESIDENT = flags.DEFINE_float("resident", None, "The share of experts to keep resident.")

_TASKS = {
    "rewrite": (
        "Rename the function format_size to show_size in this file. Change nothing else, and answer with the whole"
        f" file.\n\n```python\n{inspect.getsource(sizes)}```"
    ),
    "prose": "Write a long story about a lighthouse keeper who finds a letter from her grandfather.",
}


Answers = dict[str, list[Generation]]


def answers() -> tuple[Answers, Answers]:
    """Without drafts, and with them.

    The two take turns, so that both meet the same load on the host. So do the tasks, so that each meets what the
    drafter has learnt from the other.
    """
    found: tuple[Answers, Answers] = collections.defaultdict(list), collections.defaultdict(list)
    loaded = functools.partial(load, MODEL.value, max_context=4096, resident=RESIDENT.value)
    with loaded(drafts=0) as plain, loaded(drafts="auto") as drafting:
        plain.warm_up()
        drafting.warm_up()
        for name in [*_TASKS] * REPEATS.value:
            prompt = plain.prompt_ids([{"role": "user", "content": _TASKS[name]}])
            for llm, own in zip((plain, drafting), found, strict=True):
                own[name].append(llm.generate(prompt, TOKENS.value))
    return found


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    without, drafting = answers()
    for name in _TASKS:
        if len({tuple(answer.token_ids) for answer in (*without[name], *drafting[name])}) > 1:
            raise RuntimeError(f"the tokens of the task {name} differ from run to run")
        before, after = (statistics.median(own.tokens_per_second for own in runs[name]) for runs in (without, drafting))
        last = drafting[name][-1]
        tokens, accepted = len(last.token_ids), last.accepted_tokens
        print(
            f"{name}: the same {tokens} tokens at {before:.1f} tokens/s without drafts and {after:.1f} with,"
            f" {after / before:.2f} x; {accepted} of {last.drafted_tokens} drafts accepted,"
            f" in {tokens - 1 - accepted} steps"
        )


if __name__ == "__main__":
    app.run(main)
