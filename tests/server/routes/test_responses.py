"""OpenAI's official client uses /v1/responses, also with the items and tools that Codex sends."""

import json
from itertools import groupby

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from eagle3_gguf.server import admission
from tests.support.generation import greedy
from tests.support.prompts import saying
from tests.support.scripted_server import CITY, call_text

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
WEATHER = {"type": "function", "name": "weather", "description": "Forecasts.", "parameters": CITY}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.*/'}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR}
GOALS = {"type": "namespace", "name": "goals", "description": "Aims.", "tools": [WEATHER | {"name": "get"}]}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def checked_events(client, **fields):
    """Returns a stream's events, after checking them against the SDK's types and against each other."""
    with client.responses.with_streaming_response.create(model="any", stream=True, **fields) as raw:
        lines = [line.split(": ", 1)[1] for line in raw.iter_lines() if line.startswith(("event", "data"))]
    events = list(map(EVENT.validate_json, lines[1::2]))
    assert [event.type for event in events] == lines[::2]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    for index, item in enumerate(output):
        deltas = [each for each in events if each.type.endswith(".delta") and each.item_id == item.id]
        text = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None)
        assert "".join(each.delta for each in deltas) == (text or item.input)
        assert {each.output_index for each in deltas} == {index}
    return events


@pytest.fixture(params=["whole", "streamed"])
def respond(request, openai_sdk):
    def respond(**fields):
        if request.param == "streamed":
            return checked_events(openai_sdk, **fields)[-1].response
        return Response.model_validate(openai_sdk.responses.create(model="any", **fields).to_dict())

    return respond


def test_the_text_is_the_engines_own(client, plain):
    expected = greedy(plain, "Hi", max_tokens=30)
    with client.responses.stream(model="any", input="Hi", temperature=0, max_output_tokens=30) as stream:
        response = list(stream)[-1].response
    assert (response.output_text, response.usage.input_tokens) == (expected.text, expected.prompt_tokens)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert client.responses.input_tokens.count(input="Hi").input_tokens == expected.prompt_tokens


def test_reasoning_text_and_calls_become_items_that_can_be_sent_back(scripted, respond):
    calls = [call_text("weather", city=city) for city in ("Oslo", "Rome")]
    scripted.will_write("<think>Hmm</think>Wait." + "\n".join(calls), "Cold.")
    history = [{"role": "user", "content": "Weather?"}]
    first = respond(input=history, instructions="Be brief.", tools=[WEATHER], parallel_tool_calls=True)
    thought, _, oslo, rome = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Hmm", "Wait.", "completed")
    assert [json.loads(call.arguments) for call in (oslo, rome)] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert first.usage.output_tokens_details.reasoning_tokens == 3
    history += [item.to_dict() for item in first.output]
    for call, output in ((oslo, "-3"), (rome, [{"type": "input_text", "text": "21"}, IMAGE])):
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    second = respond(input=history, instructions="Be brief.", tools=[WEATHER], parallel_tool_calls=True)
    assert second.output_text == "Cold."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1
    system, _, answer, *results = scripted.requests[1].messages
    assert (system.content, answer.reasoning_content, answer.content[0].text) == ("Be brief.", "Hmm", "Wait.")
    assert [call.id for call in answer.tool_calls] == [each.tool_call_id for each in results]
    assert oslo.call_id != rome.call_id
    assert results[0].content == "-3"
    assert results[1].content.startswith("21\n[An image")


def test_events_come_in_the_specified_order(scripted, openai_sdk):
    scripted.will_write("<think>Hm</think>So." + call_text("weather", city="Oslo"))
    kinds = groupby(event.type for event in checked_events(openai_sdk, input="Hi", tools=[WEATHER]))

    def item(name, has_part=True):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [kind.removeprefix("response.") for kind, _ in kinds] == [
        *["created", "in_progress", *item("reasoning_text"), *item("output_text")],
        *[*item("function_call_arguments", has_part=False), "completed"],
    ]


def test_custom_tools_and_namespaces_are_served_and_hosted_tools_left_out(scripted, respond):
    patch = '*** Begin\n+print("é\\n")\n'
    scripted.will_write(call_text("apply_patch", input=patch) + "\n" + call_text("goals__get", city="Oslo"))
    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Rules."}]}
    ]
    history.append({"role": "user", "content": "Edit."})
    fields = {"tools": [PATCH, GOALS, {"type": "web_search"}], "parallel_tool_calls": True, "store": False}
    fields |= {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    custom, nested = respond(input=history, **fields).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (nested.type, nested.namespace, nested.name) == ("function_call", "goals", "get")
    assert all(text in scripted.prompt() for text in ("*** Begin", "Aims.", "Rules."))
    assert "web_search" not in scripted.prompt()
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done."}
    respond(input=[*history, custom.to_dict(), nested.to_dict(), result], **fields)
    calls = [call.function for call in scripted.requests[1].messages[2].tool_calls]
    assert [call.name for call in calls] == ["apply_patch", "goals__get"]
    assert calls[0].arguments == {"input": patch}


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "now"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "now"}]},
    ],
)
def test_a_chosen_tool_is_forced_on_a_model_that_would_not_call_it(openai_sdk, choice):
    tools = [WEATHER, {"type": "function", "name": "now"}]
    reply = openai_sdk.responses.create(input="Hi", tools=tools, tool_choice=choice, max_output_tokens=200)
    assert [(item.name, json.loads(item.arguments)) for item in reply.output] == [("now", {})]


def test_a_call_that_is_cut_short_is_incomplete(scripted, respond):
    scripted.will_write(call_text("weather", city="x" * 99))
    response = respond(input="Hi", tools=[WEATHER], max_output_tokens=80)
    assert (response.status, [item.status for item in response.output]) == ("incomplete", ["incomplete"])


def test_structured_output_parses_into_a_model(client):
    class Reading(pydantic.BaseModel):
        valid: bool

    parsed = client.responses.parse(model="any", input="Hi", temperature=0, text_format=Reading).output_parsed
    assert isinstance(parsed, Reading)


def test_a_failure_in_mid_stream_reaches_the_sdk_and_codex(client, server):
    fields = {"grammar": saying("abc"), "ignore_eos": True}
    with pytest.raises(openai.APIError, match="No token can come next"):
        list(client.responses.create(model="any", input="Hi", stream=True, extra_body=fields))
    with server.streaming("/v1/responses", {"input": "Hi", "extra_params": fields}) as chunks:
        last = list(map(EVENT.validate_python, chunks))[-1]
    assert last.type == "response.failed"
    assert "No token can come next" in last.response.error.message


def test_only_codex_learns_of_an_overflow_from_the_stream(server):
    body = {"input": "x" * 2000, "stream": True}
    assert server.call("/v1/responses", body)[0] == 400
    status, stream = server.call("/v1/responses", body, {"originator": "codex_exec"})
    last = json.loads(stream.rpartition("data: ")[2])
    assert (status, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    assert "exceeds the available context size" in last["response"]["error"]["message"]


def test_a_silent_stream_is_kept_alive_with_events_that_change_nothing(scripted, openai_sdk, monkeypatch):
    monkeypatch.setattr(admission, "KEEP_ALIVE_SECONDS", 0)
    scripted.will_write(call_text("apply_patch", input="x" * 300))
    events = checked_events(openai_sdk, input="Hi", tools=[PATCH])
    assert [event.type for event in events].count("response.in_progress") > 1
    assert any(event.type.endswith("input.delta") and not event.delta for event in events)
    assert events[-1].response.output[0].input == "x" * 300


def test_an_output_that_answers_no_call_reaches_the_model(scripted, openai_sdk):
    output = {"type": "function_call_output", "name": "timer", "output": "Time is up."}
    scripted.will_write()
    openai_sdk.responses.create(model="any", input=[{"role": "user", "content": "Hi"}, output])
    assert "Time is up." in scripted.prompt()


def test_later_items_bring_a_subagents_task_a_new_effort_and_a_changed_tool(scripted, openai_sdk):
    task = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": "Count."},
    ]
    items = [
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        {"type": "additional_tools", "role": "developer", "tools": [WEATHER | {"description": "Newer."}]},
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": task},
    ]
    scripted.will_write()
    openai_sdk.responses.create(model="any", input=items, tools=[WEATHER], reasoning={"effort": "low"})
    (request,) = scripted.requests
    assert (request.reasoning_effort, [message.role for message in request.messages]) == ("high", ["user"])
    assert all(text in scripted.prompt() for text in ("Task:", "Count.", "Newer."))
    assert "Forecasts." not in scripted.prompt()


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
        ({"input": [{"type": "computer_call"}]}, "computer_call are not supported"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "has no call_id"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "Images"),
        ({"input": []}, "input has no message"),
        ({"input": "x" * 5000}, "exceeds the available context size"),
        ({"background": True}, "background is not supported"),
        ({"temperature": "hot"}, "temperature is not valid"),
        ({"tools": [WEATHER, PATCH | {"name": "weather"}]}, "Two tools are named weather"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "Choose a function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_400_that_names_it(openai_sdk, fields, phrase):
    with pytest.raises(openai.BadRequestError, match=phrase):
        openai_sdk.responses.create(model="any", input="Hi", extra_body=fields)
