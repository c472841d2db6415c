"""Anthropic's official client uses /v1/messages, also with what Claude Code sends."""

import json
from itertools import groupby

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.support.generation import greedy
from tests.support.prompts import saying
from tests.support.scripted_server import CITY, KEY, call_text
from tests.support.serving import Client

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
WEATHER = {"name": "weather", "description": "Forecasts.", "input_schema": CITY}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def asking(content="Hi", **fields):
    return {"model": "any", "max_tokens": 300, "messages": [{"role": "user", "content": content}]} | fields


@pytest.fixture(params=["whole", "streamed"])
def ask(request, anthropic_sdk):
    def ask(**fields):
        if request.param == "whole":
            return Message.model_validate(anthropic_sdk.messages.create(**asking(**fields)).to_dict())
        with anthropic_sdk.messages.stream(**asking(**fields)) as stream:
            return stream.get_final_message()

    return ask


def test_the_text_and_the_counts_are_the_engines_own(server, plain):
    expected = greedy(plain, "Hello there", max_tokens=30)
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        fields = asking("Hello there", max_tokens=30, extra_body={"temperature": 0})
        reply = [client.messages.create(**fields) for _ in range(2)][-1]
        counted = [
            client.messages.count_tokens(model="any", messages=asking(text)["messages"]).input_tokens
            for text in ("Hello there", "Hello there" + "x" * 2000)
        ]
    assert (reply.content[0].text, reply.stop_reason) == (expected.text, "max_tokens")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (1, 30)
    assert reply.usage.cache_read_input_tokens == expected.prompt_tokens - 1
    assert counted == [expected.prompt_tokens, expected.prompt_tokens + 2000]


def test_thinking_text_and_calls_become_blocks_that_can_be_sent_back(scripted, ask):
    calls = [call_text("weather", city=city) for city in ("Oslo", "Rome")]
    scripted.will_write("<think>Hm</think>Wait." + "\n".join(calls), "Cold.")
    fields = {"tools": [WEATHER], "tool_choice": {"type": "auto", "disable_parallel_tool_use": False}}
    first = ask(**fields)
    thought, text, oslo, rome = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm", "Wait.", "tool_use")
    assert thought.signature
    assert (oslo.name, oslo.input, rome.input) == ("weather", {"city": "Oslo"}, {"city": "Rome"})
    results = [
        {"type": "tool_result", "tool_use_id": oslo.id, "content": "No data", "is_error": True},
        {"type": "tool_result", "tool_use_id": rome.id, "content": [{"type": "text", "text": "21"}, IMAGE]},
        {"type": "text", "text": "Go on."},
    ]
    history = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(messages=asking()["messages"] + history, **fields)
    assert (second.content[0].text, second.stop_reason) == ("Cold.", "end_turn")
    _, answer, failed, worked, user = scripted.requests[1].messages
    assert (answer.reasoning_content, answer.content[0].text, user.content[0].text) == (
        "Hm",
        "Wait.",
        "Go on.",
    )
    assert [call.id for call in answer.tool_calls] == [failed.tool_call_id, worked.tool_call_id]
    assert failed.content == "Error: No data"
    assert worked.content.startswith("21\n[An image")


def test_events_fit_the_sdks_types_and_come_in_order(scripted, anthropic_sdk):
    scripted.will_write("<think>Hm</think>So." + call_text("weather", city="Oslo"))
    stream = anthropic_sdk.messages.create(**asking(tools=[WEATHER]), stream=True)
    events = [EVENT.validate_python(event.to_dict()) for event in stream]
    kinds = groupby(each.delta.type if each.type == "content_block_delta" else each.type for each in events)
    start, stop = "content_block_start", "content_block_stop"
    assert [kind for kind, _ in kinds] == [
        *["message_start", start, "thinking_delta", "signature_delta", stop, start, "text_delta", stop],
        *[start, "input_json_delta", stop, "message_delta", "message_stop"],
    ]


def test_the_stop_sequence_is_named(scripted, ask):
    scripted.will_write("one, two; three")
    reply = ask(stop_sequences=["three", ";"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "one, two",
        "stop_sequence",
        ";",
    )


def test_a_call_that_is_cut_short_keeps_no_half_argument(scripted, ask):
    scripted.will_write(call_text("weather", city="x" * 99))
    reply = ask(tools=[WEATHER], max_tokens=80)
    assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {})


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "now"}])
def test_a_tool_can_be_forced(ask, choice):
    reply = ask(tools=[{"name": "now", "input_schema": {}}], tool_choice=choice)
    assert (reply.stop_reason, reply.content[0].name, reply.content[0].input) == ("tool_use", "now", {})


def test_a_thinking_budget_ends_the_thinking(scripted, anthropic_sdk):
    scripted.will_write("<think>" + "x" * 50 + "</think>")
    reply = anthropic_sdk.messages.create(**asking(thinking={"type": "enabled", "budget_tokens": 5}))
    assert reply.content[0].thinking == "x" * 5
    anthropic_sdk.messages.create(**asking(thinking={"type": "disabled"}))
    assert scripted.requests[1].reasoning_effort == "none"


def test_structured_output_fits_its_schema(anthropic_sdk):
    schema = {"type": "object", "properties": {"valid": {"const": True}}, "required": ["valid"]}
    config = {"format": {"type": "json_schema", "schema": schema}}
    reply = anthropic_sdk.messages.create(**asking(output_config=config))
    assert json.loads(reply.content[0].text) == {"valid": True}


def test_claude_codes_requests_lose_no_text_and_share_a_prompt(scripted, anthropic_sdk):
    def block(text):
        return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}

    found = [{"type": "tool_reference", "tool_name": "weather"}]
    messages = [
        {"role": "user", "content": [block("Question.")]},
        {"role": "system", "content": [block("Environment.")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": found}]},
    ]
    tools = [WEATHER | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}]
    fields = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}, "max_tokens": 9}
    scripted.will_write()
    for stamp in ("cc_version=2.1.456; cc_entrypoint=cli;", "cc_version=2.1.789; cch=a5145;"):
        system = [block(f"x-anthropic-billing-header: {stamp}"), block("Rules.")]
        anthropic_sdk.beta.messages.create(**asking(messages=messages, system=system, tools=tools, **fields))
    prompt = scripted.prompt(0)
    assert prompt == scripted.prompt(1)
    assert all(
        text in prompt for text in ("Rules.", "Question.", "Environment.", "Forecasts.", "now available")
    )
    assert "web_search" not in prompt


def test_system_messages_add_and_remove_tools(scripted, anthropic_sdk):
    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    defined = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER}}
    changes = [change("removal", "gone"), change("removal", "back"), change("addition", "back"), defined]
    tools = [{"name": name, "input_schema": {}} for name in ("weather", "gone", "back")]
    messages = [*asking()["messages"], {"role": "system", "content": changes}]
    scripted.will_write()
    anthropic_sdk.beta.messages.create(**asking(messages=messages, tools=tools))
    (request,) = scripted.requests
    offered = {tool.function.name: tool.function.description for tool in request.tools}
    assert offered == {"back": "", "weather": "Forecasts."}
    assert [message.role for message in request.messages] == ["user"]


def test_claude_code_learns_that_the_context_is_full_and_by_how_much(server):
    def send(length):
        return server.call("/v1/messages", asking("x" * length))[1]

    overhead = server.call("/v1/messages/count_tokens", asking("x"))[1]["input_tokens"] - 1
    assert send(1023 - overhead)["stop_reason"] == "model_context_window_exceeded"
    assert "prompt is too long: 1024 tokens > 1023 maximum" in send(1024 - overhead)["error"]["message"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "phrase"),
    [
        (asking("x" * 5000), {}, 400, "exceeds the available context size"),
        (asking([IMAGE]), {}, 400, "Images"),
        (asking([{"type": "tool_result"}]), {}, 400, "has no tool_use_id"),
        (asking([{"type": "container_upload"}]), {}, 400, "container_upload are not supported"),
        (asking(tools=[{"name": "f"}]), {}, 400, "has no input_schema"),
        (asking(tool_choice={"type": "any"}), {}, 400, "not in tools"),
        (asking(messages=[]), {}, 400, "messages is not valid"),
        (b"{", {}, 400, "not valid JSON"),
        (asking(), {"x-api-key": "wrong"}, 401, "x-api-key"),
        (asking(), {"Host": "host.docker.internal:8080"}, 403, "--allow-host host.docker.internal."),
        (None, {}, 405, "Method Not Allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_has_anthropics_shape(scripted, body, headers, status, phrase):
    found, reply = Client(scripted.port).call("/v1/messages", body, {"x-api-key": KEY} | headers)
    assert found == status
    assert phrase in ErrorResponse.model_validate(reply).error.message


@pytest.mark.parametrize(("bearer", "key"), [(KEY, "other"), ("other", KEY)])
def test_the_key_may_be_in_either_header(scripted, bearer, key):
    headers = {"Authorization": f"Bearer {bearer}", "x-api-key": key}
    assert Client(scripted.port).call("/v1/messages/count_tokens", asking(), headers)[0] == 200


def test_a_failure_in_mid_stream_is_an_error_event(anthropic_sdk):
    fields = asking(stream=True, extra_body={"grammar": saying("abc"), "ignore_eos": True})
    with pytest.raises(anthropic.APIStatusError, match="No token can come next"):
        list(anthropic_sdk.messages.create(**fields))
