"""A trained model whose template never prints a call goes through a whole tool loop."""

import json

import pytest

from tests.support.real_models import converted_by_llama_cpp
from tests.support.serving import CHAT, start_server
from tests.support.tool_calls import tool

pytestmark = pytest.mark.slow

WEATHER = tool("get_weather", ["city"], city={"type": "string"})
WEATHER["function"]["description"] = "Get the weather in a city."


def test_granite_calls_a_tool_with_no_content_and_then_uses_its_result():
    model = converted_by_llama_cpp("ibm-granite/granite-3.1-1b-a400m-instruct")
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    body = {"messages": messages, "tools": [WEATHER], "temperature": 0, "max_tokens": 48}
    with start_server("-m", model, "-t", 1, "-c", 1024, "-np", 1, "--no-draft") as server:
        first = server.call(CHAT, body)[1]["choices"][0]["message"]
        (call,) = first["tool_calls"]
        messages += [first, {"role": "tool", "tool_call_id": call["id"], "content": "Sunny, 21 C"}]
        second = server.call(CHAT, body)[1]["choices"][0]["message"]
    assert (first["content"], json.loads(call["function"]["arguments"])) == (None, {"city": "Oslo"})
    assert "sunny" in second["content"].lower()
    assert "<" not in second["content"]
