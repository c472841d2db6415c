"""pydantic-ai runs its tool loop through each of the three chat protocols."""

import asyncio

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.scripted_server import KEY, call_text


def model_of(protocol, url):
    if protocol == "messages":
        return AnthropicModel("any", provider=AnthropicProvider(base_url=url, api_key=KEY))
    kind = OpenAIChatModel if protocol == "chat" else OpenAIResponsesModel
    return kind("any", provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_a_tool_is_run_and_the_model_sees_its_result(scripted, protocol, streams):
    agent, asked = Agent(model_of(protocol, scripted.url)), []

    @agent.tool_plain
    def weather(city: str) -> str:
        asked.append(city)
        return "sleet"

    async def run():
        async with agent:
            if not streams:
                return (await agent.run("Weather?")).output
            async with agent.run_stream("Weather?") as result:
                return await result.get_output()

    scripted.will_write("<think>Hm</think>" + call_text("weather", city="Oslo"), "Wet.")
    assert (asyncio.run(run()), asked) == ("Wet.", ["Oslo"])
    assert "sleet" in scripted.prompt(1)
    assert scripted.requests[1].messages[1].reasoning_content == "Hm"
