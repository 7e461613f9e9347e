"""A loaded model, as its user sees it."""

import contextlib
import dataclasses
import datetime
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, overload

import jax
import numpy as np

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.checkpoint.naming import Naming
from jax_moe_offload.checks import check_count
from jax_moe_offload.conversation.enforcement import json_grammar
from jax_moe_offload.conversation.prompter import Prompter
from jax_moe_offload.conversation.reply import Reply, ReplyStream
from jax_moe_offload.conversation.responder import ReplyRequest, Responder
from jax_moe_offload.engine import sequence as requests
from jax_moe_offload.engine.constraint import GrammarCompiler
from jax_moe_offload.engine.engine import Activity, Engine
from jax_moe_offload.engine.prefix_folder import PrefixFolder
from jax_moe_offload.engine.prompts import Prompt, TokenIds, is_batch, prompt_ids
from jax_moe_offload.engine.sampler import own_logprobs, read_report
from jax_moe_offload.engine.sampling import MOST_LOGPROBS, Sampling
from jax_moe_offload.engine.state import choices_shape
from jax_moe_offload.engine.text import AnswerText
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.generation.chat import Chat
from jax_moe_offload.loading.plan import Plan
from jax_moe_offload.models import Model, Progress
from jax_moe_offload.models.forward import Forward
from jax_moe_offload.models.module import CausalLM
from jax_moe_offload.placement import TraceRecorder
from jax_moe_offload.streams import FinishReason, Generation, Stream, Submission

Dicts = Sequence[Mapping[str, Any]]


class Memory(NamedTuple):
    """What `LLM.memory` returns, in bytes. All but `prefixes_in_ram` are of one device."""

    dense: int  # with any adapters
    experts: int
    cache: int
    scratch: int
    staging: int
    prefixes_in_ram: int


class LLM:
    """What `load` returns. Any number of threads may use it: their requests run side by side.

    Attributes:
        sees_images: whether conversations may have images.
        reuse_prefixes: set it to False to read every prompt whole, as for a timing. It changes no answer.
    """

    def __init__(
        self,
        model: Model,
        checkpoint: Checkpoint,
        plan: Plan,
        progress: Progress,
        folder: PrefixFolder | None = None,
        blindness: str | None = None,
    ) -> None:
        self.plan = plan
        self.pool = model.pool
        self.tokenizer = checkpoint.tokenizer
        self.stop_ids = checkpoint.stop_ids
        self.reuse_prefixes = True
        self._decoder = model.decoder
        self._tower = None if model.vision_weights is None else model.decoder.vision
        self.sees_images, self._blindness = self._tower is not None, blindness
        names = (name for weight in jax.tree.leaves(model.decoder.weights()) for name, _ in weight.parts)
        self._naming = Naming.of(checkpoint.config, checkpoint.tensors, names)
        self._engine = Engine(model, plan.layout, progress, folder=folder)
        self._forwards: dict[bool, Forward] = {}  # Modules that share one have equal graphs, and so share programs.
        self._grammars = None if self.tokenizer is None else GrammarCompiler(self.tokenizer, model.decoder.vocabulary)
        self._prompter: tuple[datetime.date, Prompter] | None = None

    def warm_up(self, wait: bool = True) -> None:
        """Compiles every program, so that no request waits for the compiler. Otherwise each is compiled when needed.

        With `wait=False` it returns once a plain request can run alone, and the rest are compiled while none runs.
        """
        self._engine.warm_up(wait)
        if wait and self._grammars is not None:
            self._grammars.warm_up()

    def activity(self) -> Activity:
        """How many requests are `running`, and how many are `waiting` for their turn."""
        return self._engine.activity()

    def memory(self) -> Memory:
        """How the memory is divided now."""
        plan, arena = self.plan, self.pool.arenas[0]
        slots, spares = arena.plan.slot_and_spare_bytes(arena.classes)
        return Memory(
            dense=plan.dense_bytes + plan.adapter_bytes,
            experts=slots,
            cache=plan.state_bytes + arena.page_pieces * arena.plan.piece_bytes,
            scratch=arena.xla_bytes,
            staging=arena.staging_bytes + spares,
            prefixes_in_ram=self._engine.pages_in_ram() * plan.layout.page_bytes,
        )

    def logits(self, token_ids: TokenIds) -> np.ndarray:
        """Float32 `[tokens, vocabulary]`: row `i` scores the token that follows `token_ids[i]`."""
        return self._read_out([token_ids], "logits")[0]

    def score(self, prompts: Sequence[Prompt]) -> list[np.ndarray]:
        """For each text or list of ids, float32 `[tokens - 1]`: the log-probability of each token but the first."""
        if not is_batch(prompts) and (isinstance(prompts, str) or len(prompts)):
            raise ValueError("score takes a list of prompts; put a single text or list of token ids in a list")
        return list(map(own_logprobs, self._read_out(prompts, "score")))

    def prompt_logprobs(
        self, prompt: Prompt, top: int = 0, cancel: threading.Event | None = None
    ) -> list[requests.Logprobs]:
        """For each token but the first: its log-probability, and those of the `top` likeliest in its place.

        Another thread may set `cancel` to stop it, and then the list is empty.
        """
        check_count("top", top, 0, MOST_LOGPROBS)
        (rows,) = self._read_out([prompt], "score", cancel)
        return [] if rows is None else [read_report(row, top) for row in rows]

    @overload
    def generate(
        self, prompt: Prompt, max_new_tokens: int = ..., temperature: float = ..., **options: Any
    ) -> Generation: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_new_tokens: int = ..., temperature: float = ..., **options: Any
    ) -> list[Generation]: ...

    def generate(
        self, prompt: Any, max_new_tokens: int = 64, temperature: float = 0.0, **options: Any
    ) -> Generation | list[Generation]:
        """Continues a text or token ids, with no chat template. It takes the arguments of `stream`.

        A list of prompts, of any lengths, runs side by side and gives a list of answers.
        """
        if not is_batch(prompt):
            return self.stream(prompt, max_new_tokens, temperature, **options).result()
        choices, routing = options.pop("choices", None), options.pop("routing", False)
        if choices is not None and len(choices) != len(prompt):
            raise ValueError(f"choices has {len(choices)} entries; give one for each of the {len(prompt)} prompts")
        sampling = Sampling(temperature, **options)
        submissions = [
            self._submission(
                one, max_new_tokens, sampling, None if choices is None else choices[i], routing=routing, index=i
            )
            for i, one in enumerate(prompt)
        ]
        if max_new_tokens > 1:
            self._engine.prepare_batch(submissions[0].sequence.request, len(submissions))
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(Stream(submission)) for submission in submissions]
            for stream in streams:
                stream.start()
            return [stream.result() for stream in streams]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        *,
        choices: np.ndarray | None = None,
        routing: bool = False,
        **sampling: Any,
    ) -> Stream:
        """Checks the request and compiles for it, then returns the answer as an iterator over pieces of text.

        Args:
            prompt: a text, or token ids, which are used as given.
            max_new_tokens: the answer also ends at a stop token or string, or when `max_context` is full.
            temperature: 0 is greedy.
            choices: for benchmarks, ids `[positions, layers, top_k]` that replace the routers' own.
            routing: whether the answer has each token's experts. The prefix cache is then not used.
            **sampling: `top_k`, `top_p`, `min_p`, `seed`, `presence_penalty`, `frequency_penalty`,
                `repetition_penalty`, `logit_bias`, `stop`, `logprobs` and `json_schema`; see `Sampling`.
        """
        return Stream(
            self._submission(prompt, max_new_tokens, Sampling(temperature, **sampling), choices, routing=routing)
        )

    def streams(self, n: int, prompt: Prompt, max_new_tokens: int | None, **sampling: Any) -> list[Stream]:
        """`stream` for `n` answers that draw differently. The request is checked and tokenized once."""
        first = self._submission(prompt, max_new_tokens, Sampling(**sampling))
        forks = [first.fork(index, self._text(first.sequence.request)) for index in range(1, check_count("n", n, 1))]
        return list(map(Stream, [first, *forks]))

    def respond(
        self,
        messages: Dicts,
        tools: Dicts | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Reply:
        """Returns the assistant's next turn. It takes the arguments of `respond_stream`."""
        return self.respond_stream(messages, tools, template_variables, **options).result()

    def respond_stream(
        self,
        messages: Dicts,
        tools: Dicts | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> ReplyStream:
        """Checks the request and compiles for it, then returns the assistant's next turn as an iterator over events.

        It takes the arguments of `respond_streams`.
        """
        return self.respond_streams(1, messages, tools, template_variables, **options)[0]

    def respond_streams(
        self,
        n: int,
        messages: Dicts,
        tools: Dicts | None = None,
        template_variables: Mapping[str, Any] | None = None,
        *,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        max_new_tokens: int | None = None,
        **sampling: Any,
    ) -> list[ReplyStream]:
        """`n` answers that draw differently. The prompt and the grammar are made once.

        `messages`, `tools`, `tool_choice` and `parallel_tool_calls` are as in OpenAI's chat completions. Without
        `max_new_tokens`, an answer may fill the context. The other arguments are those of `chat`.
        """
        responder = self._responder()
        conversation, choice = responder.conversation(messages, tools, template_variables, tool_choice)
        request = responder.request(conversation, choice, parallel_tool_calls, responder.sampling(sampling))
        first = self.prepare_reply(request, max_new_tokens)
        forks = [first.fork(index, request.new_text()) for index in range(1, check_count("n", n, 1))]
        return [ReplyStream(submission, request.new_parser()) for submission in (first, *forks)]

    def prepare_reply(self, request: ReplyRequest, max_new_tokens: int | None) -> Submission:
        """The step from a conversation to the engine, for `respond` and for a `Chat`."""
        return self._submission(
            request.prompt,
            max_new_tokens,
            request.sampling,
            text=request.new_text(),
            grammar=request.grammar,
            prefill_ids=request.prefill_ids,
            more_stop_ids=request.stop_ids,
            resume_points=request.resume_points,
            has_next_turn=True,
            images=request.images,
        )

    def prompt_ids(
        self, messages: Dicts, tools: Dicts | None = None, template_variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The prompt that `respond` makes of these."""
        responder = self._responder()
        prompt = responder.prompter.render(responder.conversation(messages, tools, template_variables)[0])
        return responder.prompter.with_images(prompt, prompt.ids)[0]

    def count_tokens(
        self,
        messages: Dicts,
        tools: Dicts | None = None,
        template_variables: Mapping[str, Any] | None = None,
        *,
        tool_choice: str | Mapping[str, Any] = "auto",
    ) -> int:
        """The length of the prompt that `respond` makes of these, even if it is far past `max_context`."""
        responder = self._responder()
        return responder.prompter.count(responder.conversation(messages, tools, template_variables, tool_choice)[0])

    def chat(
        self, system: str | None = None, *, template_variables: Mapping[str, Any] | None = None, **sampling: Any
    ) -> Chat:
        """Starts a conversation in the checkpoint's chat template.

        It takes the sampling options of `stream`, which default to the checkpoint's.
        `template_variables` are handed to the template, such as `{"enable_thinking": False}`.
        """
        return Chat(self, self._responder(), system, sampling, dict(template_variables or {}))

    def module(self, *, remat: bool = False) -> CausalLM:
        """A Flax module over the same weights, adapters and pool. `remat` recomputes layers in the backward pass."""
        model = self._engine.model
        forward = self._forwards.setdefault(remat, Forward(model.decoder, self.pool, remat))
        return CausalLM(forward, model, self._naming)

    def update(self, module: CausalLM) -> None:
        """Generates with this module's weights and adapters from now on. Open requests end."""
        if not isinstance(module, CausalLM) or module.pool is not self.pool:
            raise ValueError("update takes what this model's module() returned, or a trained copy of that")
        reason = "llm.update has replaced the weights that this request was made for; send it again"
        model = module.as_model(self._engine.model)
        self._engine = self._engine.replaced(model, reason)
        self.plan = dataclasses.replace(self.plan, adapter_bytes=model.adapter_bytes)

    def close(self) -> None:
        """Ends any open request, and frees the pool, the weights and the cache."""
        self._engine.close()
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._engine.close()
        self.pool.__exit__(kind)  # A failed pool does not hide the exception that is under way.

    def _responder(self) -> Responder:
        if self.tokenizer is None:
            raise CheckpointError("the checkpoint has no tokenizer.json, so it cannot chat; generate from token ids")
        # A template's clock stands still, so a model that runs for days needs a new one each day.
        if self._prompter is None or self._prompter[0] != datetime.date.today():
            self._prompter = datetime.date.today(), Prompter(self.tokenizer, self.plan.max_context, self._tower)
        return Responder(self._prompter[1], bool(self.plan.layout.snapshots), self._blindness)

    def _submission(
        self,
        prompt: Prompt,
        max_new_tokens: int | None,
        sampling: Sampling,
        choices: Any = None,
        *,
        routing: bool = False,
        text: AnswerText | None = None,
        grammar: tuple[str, str] | None = None,
        prefill_ids: Sequence[int] = (),
        more_stop_ids: Iterable[int] = (),
        **fields: Any,
    ) -> Submission:
        """Checks a request and compiles for it. By default the answer's text continues the prompt's.

        `grammar` is Lark text and the name of the argument that asked for it, and by default follows from
        `sampling.json_schema`. Its start must match `prefill_ids`. `fields` are those of `Request`.
        """
        cancellation_point()
        wanted = None if max_new_tokens is None else check_count("max_new_tokens", max_new_tokens, 1)
        ids = self._prompt_ids(prompt, wanted or 1)
        room = self.plan.max_context - len(ids) + 1  # The last token never enters the cache.
        for token in sampling.logit_bias or ():
            check_count("logit_bias's token id", token, 0, self._decoder.vocabulary - 1)
        if list((sampling.logit_bias or {}).values()).count(-np.inf) == self._decoder.vocabulary:
            raise ValueError("logit_bias forbids every token; leave at least one above -inf")
        if sampling.stop and self.tokenizer is None:
            raise ValueError("the checkpoint has no tokenizer.json, so it cannot look for stop strings; leave stop out")
        stop_ids = frozenset({*self.stop_ids, *more_stop_ids})
        if grammar is None and sampling.json_schema is not None:
            grammar = json_grammar(sampling.json_schema, sampling.strict_schema)
        if grammar is not None:
            if self._grammars is None:
                raise ValueError("the checkpoint has no tokenizer.json, so it cannot enforce json_schema; leave it out")
            fields["constraint"] = self._grammars.compile(*grammar, stop_ids)
            if prefill_ids:
                fields["constraint"].skip(list(prefill_ids))
        reuse = self._reuses
        if not isinstance(routing, bool | np.bool_):
            raise ValueError(
                f"routing is a {type(routing).__name__}; give True or False, and replay ids in llm.module()"
            )
        if routing:
            reuse, fields["routing_shape"] = False, choices_shape(self._decoder, 0).shape[1:]
        request = requests.Request(ids, min(wanted or room, room), sampling, stop_ids, reuse=reuse, **fields)
        if choices is not None:
            request = dataclasses.replace(request, choices=self._checked_choices(choices, request.positions))
        self._engine.prepare(request)
        limit: FinishReason = "max_new_tokens" if wanted and wanted <= room else "max_context"
        return Submission(self._engine, requests.Sequence(request, text or self._text(request)), limit, self.plan)

    @property
    def _reuses(self) -> bool:
        """Whether requests use the prefix cache. They do not while a trace is recorded, which needs whole prompts."""
        return self.reuse_prefixes and not any(isinstance(observer, TraceRecorder) for observer in self.pool.observers)

    def _text(self, request: requests.Request) -> AnswerText | None:
        """The detokenizer of an answer that continues its prompt's text, or None without a tokenizer."""
        if self.tokenizer is None:
            return None
        return AnswerText.behind(request.prompt.tolist(), self.tokenizer, request.sampling.stop or ())

    def _read_out(
        self, prompts: Sequence[Prompt], readout: Literal["logits", "score"], cancel: threading.Event | None = None
    ) -> list[Any]:
        """An array for each prompt, or None for one that was cancelled."""

        def client() -> object:
            return None if cancel is not None and cancel.is_set() else True

        sequences = [
            requests.Sequence(requests.Request(ids, 0, readout=readout, reuse=self._reuses), client=client)
            for ids in map(self._prompt_ids, prompts)
        ]
        try:
            for sequence in sequences:
                self._engine.submit(sequence)
            endings: list[Any] = [self._engine.next_event(sequence.events) for sequence in sequences]
            return [ending.readout for ending in endings]
        finally:
            for sequence in sequences:
                sequence.cancelled = True

    def _prompt_ids(self, prompt: Prompt, max_new_tokens: int = 0) -> np.ndarray:
        return prompt_ids(prompt, self.tokenizer, self._decoder.vocabulary, self.plan.max_context, max_new_tokens)

    def _checked_choices(self, given: Any, positions: int) -> np.ndarray:
        choices, needed = np.asarray(given), choices_shape(self._decoder, positions).shape
        if choices.ndim != len(needed) or choices[:positions].shape != needed:
            raise ValueError(f"choices has shape {list(choices.shape)}; [positions, layers, top_k] is {list(needed)}")
        return choices[:positions].astype(np.int32)
