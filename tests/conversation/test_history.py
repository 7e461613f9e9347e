"""The normal form of a conversation, and the effort that a template is given."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chat_templates import assistant, result, user

from jax_moe_offload.conversation.efforts import nearest_effort, template_efforts
from jax_moe_offload.conversation.history import NO_RESULT, normalized
from jax_moe_offload.conversation.messages import checked_messages

REMINDER = "<system-reminder>\nLate\n</system-reminder>"


def calling(*ids):
    calls = [{"id": id, "function": {"name": "run", "arguments": {}}} for id in ids]
    return {"role": "assistant", "tool_calls": calls}


def answer(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def system(content):
    return {"role": "system", "content": content}


def outline(*messages):
    """After the first message: the ids of calls, `id=content` for a result, and `role:content` for the rest."""

    def line(message):
        if "tool_calls" in message:
            return message["content"] + ",".join(call["id"] for call in message["tool_calls"])
        label = f"{message['tool_call_id']}=" if message["role"] == "tool" else f"{message['role']}:"
        return label + message["content"]

    return list(map(line, normalized(checked_messages([user("?"), *messages]))[1:]))


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([calling("a", "b"), answer("b", "B")], ["a,b", f"a={NO_RESULT}", "b=B"]),
        ([calling("a"), user("Stop")], ["a", f"a={NO_RESULT}", "user:Stop"]),
        ([calling("a", "b"), answer("x", "X"), answer("a", "A")], ["a,b", "a=A", "b=X"]),
        ([calling("", ""), answer("", "1"), answer("", "2")], [",", "=1", "=2"]),
        ([calling("a", "b"), answer("a", "1"), answer("a", "2")], ["a,b", "a=1\n\n2", f"b={NO_RESULT}"]),
        ([calling("a"), calling("b"), answer("b", "B"), answer("a", "A")], ["a", "a=A", "b", "b=B"]),
        ([calling("a"), calling("a"), answer("a", "A")], ["a", f"a={NO_RESULT}", "a", "a=A"]),
        ([calling("a", "b"), answer("b", "B"), user("Hm"), answer("a", "A")], ["a,b", "a=A", "b=B", "user:Hm"]),
        ([assistant("So "), calling("a"), answer("a", "")], ["So a", "a="]),
        ([result("Alone")], ["call_0=Alone"]),
        ([calling("a"), answer("a", "A"), system("Late")], ["a", f"a=A\n\n{REMINDER}"]),
        ([calling("a"), system("Late"), answer("a", "A"), user("Hm")], ["a", f"a=A\n\n{REMINDER}", "user:Hm"]),
        ([calling("a"), answer("a", "A"), user(REMINDER * 2)], ["a", f"a=A\n\n{REMINDER * 2}"]),
        (
            [calling("a"), answer("a", "A"), user(f"{REMINDER}Hm{REMINDER}")],
            ["a", "a=A", f"user:{REMINDER}Hm{REMINDER}"],
        ),
        ([assistant("Hi"), system("Late")], ["assistant:Hi", "user:Late"]),
    ],
)
def test_each_call_gets_one_result_and_a_reminder_opens_no_turn(messages, expected):
    assert outline(*messages) == expected


@settings(max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 4).flatmap(lambda count: st.permutations("abcd"[:count])), min_size=1, max_size=3))
def test_the_order_of_results_does_not_matter_though_turns_repeat_their_ids(orders):
    def conversation(arrange):
        steps = (
            [calling(*sorted(ids)), *(answer(id, f"{id}{i}") for id in arrange(ids))] for i, ids in enumerate(orders)
        )
        return checked_messages([user("?"), *(message for step in steps for message in step)])

    assert normalized(conversation(list)) == conversation(sorted)


@pytest.mark.parametrize(
    ("source", "accepted", "expected"),
    [
        ("", ("low", "medium", "xhigh"), "low low low medium xhigh xhigh xhigh"),
        ("", ("low", "high", "max"), "low low low high high max max"),
        ("Reasoning: {{ reasoning_effort }}", None, "low low low medium high high high"),
        ("{% if reasoning_effort == 'max' %}", None, "low low low medium high max max"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(source, accepted, expected):
    offered = template_efforts(source, lambda effort: accepted is None or effort in accepted)
    asked = "none", "minimal", "low", "medium", "high", "xhigh", "max"
    assert [nearest_effort(effort, offered) for effort in asked] == expected.split()
