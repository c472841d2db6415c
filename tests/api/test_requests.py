"""A request's `prediction` is text or text parts, and nothing else."""

import pytest

from eagle3_gguf.api.openai.requests import ChatRequest
from tests.support.prompts import chat_of
from tests.support.serving import CHAT


@pytest.mark.parametrize("content", ["ab", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]])
def test_a_prediction_is_read_and_changes_no_answer(server, content):
    body = chat_of(max_tokens=20, prediction={"type": "content", "content": content})
    assert ChatRequest.model_validate(body).prediction.text == "ab"
    assert server.call(CHAT, body)[1]["choices"] == server.call(CHAT, chat_of(max_tokens=20))[1]["choices"]


@pytest.mark.parametrize(
    "prediction", ["ab", {"type": "content"}, {"type": "file", "content": "ab"}, {"content": [1]}]
)
def test_a_bad_prediction_is_refused_by_name(server, prediction):
    status, reply = server.call(CHAT, chat_of(max_tokens=1, prediction=prediction))
    assert (status, reply["error"]["param"].split(".")[0]) == (400, "prediction")
