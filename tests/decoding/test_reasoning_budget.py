"""A reasoning budget ends the reasoning where llama-server ends it, with drafts and without."""

import json

import pytest

from eagle3_gguf import Engine
from eagle3_gguf.api.openai.requests import ChatRequest
from eagle3_gguf.api.service import Defaults, Service
from eagle3_gguf.bench.peer import start_peer
from eagle3_gguf.decoding.reasoning_budget import BudgetKeeper, ReasoningBudget
from tests.support.prompts import chat_of
from tests.support.serving import CHAT, start_server

# The tiny model never ends its reasoning by itself.
OPENED = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>"}]


def written(pieces, tokens, spent=None):
    """Returns the text when a model that wants to write `pieces` is held to a budget."""
    vocabulary = [b"!", b"</t>", *pieces]
    keeper = BudgetKeeper(
        ReasoningBudget(tokens, b"<t>", [b"</t>", b"<call>"], [0, 1], vocabulary.__getitem__, spent)
    )
    text = b""
    for wanted in range(2, len(vocabulary)):
        while (forced := keeper.forced) is not None:
            keeper.accept(forced)
            text += vocabulary[forced]
        keeper.accept(wanted)
        text += vocabulary[wanted]
    return text


@pytest.mark.parametrize(
    ("pieces", "tokens", "spent", "expected"),
    [
        (b"<t> a b c d", 2, None, b"<t>ab!</t>cd"),
        (b"<t> a", 0, None, b"<t>!</t>a"),
        (b"a b c", 0, None, b"abc"),
        (b"a b c", 3, 1, b"ab!</t>c"),
        (b"a b", 3, 9, b"!</t>ab"),
        (b"< t >: a b", 1, None, b"<t>:a!</t>b"),
        (b"<t> a</ t>: b c", 2, None, b"<t>a</t>:bc"),
        (b"<t> <call> a b c", 2, None, b"<t><call>abc"),
        (b"<t> a b <t> c d", 1, None, b"<t>a!</t>b<t>c!</t>d"),
        (b"<t> \xe6 \x9d \xb1 a", 1, None, b"<t>\xe6\x9d\xb1!</t>a"),
        (b"<t> \xe6 \xe6 \xe6 \xe6 \xe6", 1, None, b"<t>\xe6\xe6\xe6\xe6!</t>\xe6"),
    ],
)
def test_where_reasoning_is_ended(pieces, tokens, spent, expected):
    assert written(pieces.split(), tokens, spent) == expected


def answer_of(engine, body):
    reply = Service(engine.prompter, "tiny", Defaults()).chat(ChatRequest.model_validate(body))
    (sequence,) = reply.sequences
    while not sequence.ended:
        engine.advance([sequence])
    return sequence.take_piece().result


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_closing_follows_the_budget_whatever_is_drafted(speculating, plain, temperature):
    body = chat_of(messages=OPENED, max_tokens=50, seed=3, temperature=temperature)
    limited = body | {"reasoning_budget_tokens": 12, "reasoning_budget_message": "Enough."}
    free, expected = answer_of(plain, body).tokens, answer_of(plain, limited).tokens
    closing = plain.prompter.split("Enough.</think>")
    at = next(index for index in range(50) if expected[index:][: len(closing)] == closing)
    assert 12 <= at <= 15  # It may wait for the end of a character.
    assert expected[:at] == free[:at]
    drafted = answer_of(speculating, limited)
    assert drafted.tokens == expected
    assert drafted.stats.draft_n_accepted > 0


def test_flags_are_defaults_for_requests(tiny):
    flags = ["--reasoning-budget", 0, "--reasoning-budget-message", "Enough.", "--no-draft", "-t", 1]
    with start_server("-m", tiny.target, *flags) as server:

        def message(**fields):
            return server.call(CHAT, chat_of(messages=OPENED, max_tokens=60, **fields))[1]["choices"][0][
                "message"
            ]

        assert message()["reasoning_content"] == "Enough."
        assert (
            message(reasoning_budget_tokens=-1, reasoning_budget_message="No.")["reasoning_content"] == "No."
        )
        longer = message(thinking_budget_tokens=5)
        assert longer == message(reasoning_budget_tokens=5) != message()
        assert longer["reasoning_content"].endswith("Enough.")
        assert json.loads(message(thinking_budget_tokens=5, json_schema={"const": [1]})["content"]) == [1]
        assert server.call(CHAT, chat_of(reasoning_budget_tokens=-2))[0] == 400


@pytest.mark.slow
def test_llama_server_gives_the_same_answer(tiny, llama_server, llama_sources):
    template = llama_sources / "models/templates/Qwen-QwQ-32B.jinja"  # Its prompts end with "<think>\n".
    # Only letters are allowed, since llama-server refuses to parse text that is not UTF-8.
    with (
        Engine(tiny.target, no_draft=True, threads=1, chat_template_file=template) as engine,
        start_peer(llama_server, ["-m", tiny.target, "--chat-template-file", template, "-t", 1]) as peer,
    ):
        model = engine.prompter.model
        letters = {str(each): 50 for each in range(model.vocabulary_size) if model.piece(each).isalpha()}
        body = chat_of(max_tokens=40, temperature=1, seed=5, logit_bias=letters)
        body |= {"reasoning_budget_tokens": 9, "reasoning_budget_message": "Stop"}
        theirs = peer.post(CHAT, body)["choices"][0]["message"]
        thought, content = answer_of(engine, body).text.split("</think>")
    assert thought.endswith("Stop")
    assert (thought, content) == (theirs["reasoning_content"].lstrip(), theirs["content"])
