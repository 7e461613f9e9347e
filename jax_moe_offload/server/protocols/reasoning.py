"""How much a request wants the model to reason. Every route takes each protocol's way to say so."""

from jax_moe_offload.conversation.efforts import EFFORTS, reasoning_variables
from jax_moe_offload.server.exchange import Json, ServedModel
from jax_moe_offload.server.fields import Fields

_BUDGET_EFFORTS = (1, "none"), (4096, "low"), (16384, "medium")  # for a budget below so many tokens
_BUDGETS = "reasoning_budget_tokens", "thinking_budget_tokens", "reasoning_budget", "thinking_budget"


def template_variables(
    body: Fields, model: ServedModel, effort: str | None = None, unasked: bool | None = None
) -> Json:
    """`effort` is from a field of the protocol's own. `unasked` says if the model reasons where no switch is given."""
    given = body.get("chat_template_kwargs", dict, default={})
    switches, efforts = zip(_plain(body), _openai(body.section("reasoning")), _anthropic(body), strict=True)
    switches = given.get("enable_thinking"), *switches
    reasons = next((switch for switch in switches if isinstance(switch, bool)), unasked)
    variables = reasoning_variables(next(filter(None, (effort, *efforts)), None), reasons)
    body.only("reasoning_format", "auto", "deepseek", why="reasoning always comes apart from the content")
    body.ignore("reasoning_control")  # It allows a later request to a route that is not here.
    return ({} if variables.get("enable_thinking") else model.variables) | variables | given


def _plain(body: Fields) -> tuple[bool | None, str | None]:
    """Ollama's `think` is a switch or an effort."""
    name = body.synonym("enable_thinking", "think")
    switch, budget = body.get(name, bool, str), _budget_effort(body, body.synonym(*_BUDGETS))
    effort = body.choice("reasoning_effort", EFFORTS) or budget
    return (None, body.choice(name, EFFORTS)) if isinstance(switch, str) else (switch, effort)


def _openai(reasoning: Fields) -> tuple[bool | None, str | None]:
    switch, budget = reasoning.get("enabled", bool), _budget_effort(reasoning, "max_tokens")
    effort = reasoning.choice("effort", EFFORTS) or budget
    reasoning.only("mode", "standard", why="the model has no such setting")
    reasoning.only("context", "auto", why="the chat template decides which reasoning stays")
    reasoning.only_off("exclude", False)
    reasoning.ignore("summary", "generate_summary")  # The reasoning is sent whole.
    reasoning.refuse_unread()
    return switch, effort


def _anthropic(body: Fields) -> tuple[bool | None, str | None]:
    if not isinstance(switch := body.get("thinking", dict, bool), dict) or not switch:
        return None if switch == {} else switch, None
    thinking = body.section("thinking")
    kind = thinking.kind("enabled", "adaptive", "between_tools", "disabled")
    effort = _budget_effort(thinking, "budget_tokens")
    thinking.ignore("display", "block_binding")  # They are about the blocks that come back, and their signatures.
    thinking.refuse_unread()
    return kind != "disabled" and effort != "none", effort


def _budget_effort(fields: Fields, name: str) -> str | None:
    """A budget is a target and no limit, and an effort is the only target that these models know. -1 asks for none."""
    if (budget := fields.count(name, -1, default=-1)) == -1:
        return None
    return next((effort for bound, effort in _BUDGET_EFFORTS if budget < bound), "high")
