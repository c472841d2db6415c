"""These fixtures give a server whose model writes what a test says, and the official clients of it."""

import anthropic
import openai
import pytest

from eagle3_gguf import Engine
from tests.support.scripted_server import KEY, scripted_server


@pytest.fixture(scope="package")
def scripted(tiny):
    with (
        Engine(tiny.target, tiny.good, threads=1, ctx_size=4096) as engine,
        scripted_server(engine) as service,
    ):
        yield service


@pytest.fixture(scope="package")
def openai_sdk(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def anthropic_sdk(scripted):
    with anthropic.Anthropic(base_url=scripted.url, api_key=KEY, max_retries=0) as client:
        yield client
