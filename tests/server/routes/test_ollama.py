"""Ollama's official client uses the routes under /api."""

import json
from contextlib import closing

import ollama
import pytest

from eagle3_gguf.api.ollama.replies import OllamaChatReply
from eagle3_gguf.api.openai.requests import ChatRequest
from tests.support.generation import greedy
from tests.support.scripted_server import CITY, KEY, call_text
from tests.support.serving import Client

HELLO = [{"role": "user", "content": "Hello there"}]
GREEDY = {"temperature": 0, "num_predict": 30}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Forecasts.", "parameters": CITY},
}


@pytest.fixture
def sdk(scripted):
    with closing(ollama.Client(scripted.url, headers={"Authorization": f"Bearer {KEY}"})) as client:
        yield client


@pytest.fixture
def unscripted(server):
    with closing(ollama.Client(server.url)) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def chat(request, sdk):
    """Gives a function that returns the last chunk of a reply, with the message of all its chunks."""

    def chat(messages=HELLO, **fields):
        if request.param == "whole":
            return sdk.chat("any", messages, **fields)
        *chunks, last = sdk.chat("any", messages, stream=True, **fields)
        assert last.done
        assert not any(chunk.done for chunk in chunks)
        last.message.content = "".join(chunk.message.content for chunk in chunks)
        last.message.thinking = "".join(chunk.message.thinking or "" for chunk in chunks) or None
        last.message.tool_calls = [
            call for chunk in chunks for call in chunk.message.tool_calls or ()
        ] or None
        return last

    return chat


def test_the_text_and_the_counts_are_the_engines_own(unscripted, plain):
    expected = greedy(plain, "Hello there", max_tokens=30)
    reply = unscripted.chat("Any:latest", HELLO, options=GREEDY)
    assert (reply.model, reply.message.content, reply.done_reason) == ("Any:latest", expected.text, "length")
    assert (reply.prompt_eval_count, reply.eval_count) == (expected.prompt_tokens, 30)
    assert reply.total_duration > reply.eval_duration > 1


@pytest.mark.parametrize("fields", [{}, {"system": "Be brief."}, {"raw": True}])
def test_generate_gives_the_engines_text_whole_or_streamed(unscripted, plain, fields):
    expected = greedy(plain, "Once", max_tokens=30, **fields).text
    assert unscripted.generate("any", "Once", options=GREEDY, **fields).response == expected
    chunks = unscripted.generate("any", "Once", options=GREEDY, stream=True, **fields)
    assert "".join(chunk.response for chunk in chunks) == expected


def test_the_options_reach_the_samplers(unscripted, plain):
    settings = {"temperature": 1.3, "top_k": 5, "repeat_penalty": 1.2, "seed": 7}
    reply = unscripted.generate("any", "Once", options=settings | {"num_predict": 30, "num_ctx": 99})
    assert reply.response == plain.generate("Once", max_tokens=30, **settings).text


def test_a_reply_streams_by_default_as_lines_of_json(server):
    with server.sending("/api/chat", {"messages": HELLO, "options": GREEDY}) as connection:
        response = connection.getresponse()
        lines = list(map(json.loads, response))
    assert response.headers["content-type"] == "application/x-ndjson"
    assert (lines[-1]["model"], lines[-1]["done"], lines[0]["done"]) == ("org/tiny", True, False)


def test_a_keep_alive_is_a_chunk_that_the_client_can_read(scripted):
    reply = OllamaChatReply(scripted.chat(ChatRequest(messages=HELLO)), "tiny", 0)
    chunk = ollama.ChatResponse.model_validate_json(reply.keep_alive())
    assert (chunk.message.content, chunk.done) == ("", False)


def test_thinking_text_and_calls_are_apart_and_can_be_sent_back(scripted, chat):
    scripted.will_write("<think>Hm</think>Wait." + call_text("weather", city="Oslo"), "Cold.")
    first = chat(tools=[WEATHER], think=True)
    (call,) = first.message.tool_calls
    assert (first.message.thinking, first.message.content, first.done_reason) == ("Hm", "Wait.", "stop")
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Oslo"})
    result = {"role": "tool", "tool_name": "weather", "content": "Minus 3"}
    assert chat([*HELLO, first.message, result], tools=[WEATHER], think=False).message.content == "Cold."
    assert '{"city": "Oslo"}' in scripted.prompt()
    assert "Minus 3" in scripted.prompt()
    assert [each.chat_template_kwargs["enable_thinking"] for each in scripted.requests] == [True, False]


def test_a_python_function_can_be_a_tool(scripted, chat):
    def add(first: int, second: int | float, note: str | None = None):
        """Adds two numbers."""

    scripted.will_write(call_text("add", first=1, second=2.5))
    (call,) = chat(tools=[add]).message.tool_calls
    assert call.function.arguments == {"first": 1, "second": 2.5}


def test_a_call_that_is_cut_short_is_left_out(scripted, chat):
    scripted.will_write(text := call_text("weather", city="Oslo" * 20))
    reply = chat(tools=[WEATHER], options={"num_predict": len(text) - 50})
    assert (reply.message.tool_calls, reply.done_reason) == (None, "length")


def test_format_holds_the_answer_to_json_or_to_a_schema(scripted, chat):
    scripted.will_write('{"a": 1}', "No.")
    assert json.loads(chat(format="json").message.content) == {"a": 1}
    only = {
        "type": "object",
        "properties": {"b": {"const": 2}},
        "required": ["b"],
        "additionalProperties": False,
    }
    assert json.loads(chat(format=only).message.content) == {"b": 2}


def test_stop_ends_the_answer(scripted, chat):
    scripted.will_write("one; two")
    assert chat(options={"stop": [";"], "num_predict": -2}).message.content == "one"


def test_the_model_is_listed_and_shown(unscripted, tiny, server):
    (listed,), shown = unscripted.list().models, unscripted.show("org/tiny")
    assert (listed.model, listed.size) == ("org/tiny", tiny.target.stat().st_size)
    assert (listed.details.family, listed.details.quantization_level) == ("llama", "F32")
    assert (shown.modelinfo["llama.block_count"], shown.capabilities) == (8, ["completion", "tools"])
    assert shown.template == server.call("/props")[1]["chat_template"]
    assert [(each.model, each.context_length) for each in unscripted.ps().models] == [("org/tiny", 1024)]
    assert len(server.call("/api/version")[1]["version"].split(".")) == 3
    with server.sending("/", method="HEAD") as connection:
        assert connection.getresponse().status == 200


def test_a_context_that_is_sent_back_is_refused_and_not_ignored(unscripted):
    first = unscripted.generate("any", "Once", options=GREEDY)
    with pytest.raises(ollama.ResponseError, match="/api/chat"):
        unscripted.generate("any", "And then?", context=first.context)


def test_the_only_model_is_always_loaded(unscripted):
    assert unscripted.chat("any").done_reason == unscripted.generate("any").done_reason == "load"
    with pytest.raises(ollama.ResponseError, match="keeps its one model loaded"):
        unscripted.generate("any", keep_alive="0s")


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"images": ["AAAA"]}, "Send text only"),
        ({"template": "{{ .Prompt }}"}, "cannot supply a template"),
        ({"context": [1, 2]}, "/api/chat"),
        ({"raw": True, "system": "Hi"}, "raw turns off"),
        ({"suffix": "end"}, "no fill-in-the-middle tokens"),
        ({"options": {"temperature": "hot"}}, "temperature is not valid"),
        ({"prompt": "x" * 2000}, "prompt is too long"),
    ],
)
def test_a_refusal_has_ollamas_shape(server, fields, phrase):
    status, body = server.call("/api/generate", {"prompt": "Hi"} | fields)
    assert status == 400
    assert phrase in body["error"]


def test_the_routes_need_the_key_and_none_downloads(scripted, sdk):
    assert Client(scripted.port).call("/api/tags")[0] == 401
    with pytest.raises(ollama.ResponseError, match="no such route"):
        sdk.pull("org/name")
