"""Drafts come from earlier requests, predictions, tools and grammars, and never change an answer."""

import json

import pytest

from eagle3_gguf import Engine
from eagle3_gguf.api.openai.requests import ChatRequest, CompletionRequest
from eagle3_gguf.api.service import Defaults, Service
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS
from eagle3_gguf.text.grammars.scout import Scout
from tests.support.crowds import finish, text_of
from tests.support.generation import greedy, watch_plans
from tests.support.prompts import PROMPT, chat_of, saying

PANGRAM = "Sphinx of black quartz, judge my vow"
FILE = 'def greet(name):\n\tprint("Hi, " + name)\n\treturn {"ok": 1}\n'


@pytest.fixture
def engine(tiny):
    with Engine(tiny.target, "none", threads=1, parallel=2) as engine:
        yield engine


def answer(engine, body, says=None):
    """Returns a request's finished sequence. With `says`, the model is pushed to write that text."""
    service = Service(engine.prompter, "tiny", Defaults())
    wanted = engine.prompter.split(says or "")

    def push(tokens, logits):
        logits[wanted[len(tokens) - sequence.prompt_length]] += 1e4

    body = body | {"max_tokens": len(wanted)} if says else body
    start, kind = (service.chat, ChatRequest) if "messages" in body else (service.complete, CompletionRequest)
    (sequence,) = start(kind(**body), push if says else None).sequences
    finish(engine, [sequence])
    assert sequence.error is None
    return sequence


@pytest.mark.parametrize(("first_shares", "second_shares"), [(True, True), (False, True), (True, False)])
def test_an_earlier_answer_is_drafted_only_if_both_requests_use_the_prompt_cache(
    engine, first_shares, second_shares
):
    answer(engine, chat_of("One", cache_prompt=first_shares), says=PANGRAM)
    second = answer(engine, chat_of("Two", cache_prompt=second_shares), says=PANGRAM)
    assert second.tally.rounds < 10 if first_shares and second_shares else second.tally.rounds > 30


def test_a_retry_drafts_the_answer_that_it_replaces_and_old_texts_are_forgotten(engine, plain):
    def rounds():
        result = greedy(engine, PROMPT, cache_prompt=True)
        assert result.tokens == greedy(plain, PROMPT).tokens
        return result.stats.rounds

    first = rounds()
    assert rounds() <= 4 < first
    for seed in range(9):
        greedy(engine, text_of(seed, 9), max_tokens=2, cache_prompt=True)
    assert rounds() > 4


def test_a_prediction_is_drafted_from_the_first_round_and_a_wrong_one_does_no_harm(engine, plain):
    body = chat_of(cache_prompt=False)
    predicting = body | {"prediction": {"type": "content", "content": PANGRAM}}
    assert answer(engine, predicting, says=PANGRAM).tally.rounds <= 3
    assert answer(engine, body, says=PANGRAM).tally.rounds > 30
    assert (
        answer(engine, predicting | {"max_tokens": 40}).tokens
        == answer(plain, body | {"max_tokens": 40}).tokens
    )


def test_a_long_copy_fills_whole_passes(engine, monkeypatch):
    text, plans = "".join(chr(97 + token % 26) for token in text_of(0, 300)), watch_plans(monkeypatch)
    answer(engine, chat_of(text), says=text)
    assert [plan.size for plan in plans[-7:-1]] == [MAX_PASS] * 6


@pytest.mark.parametrize(
    ("given", "copied"),
    [(FILE, json.dumps(FILE)), (json.dumps({"lines": [FILE]}), FILE)],
    ids=["escapes added", "escapes removed"],
)
def test_a_file_is_drafted_as_a_call_spells_it(engine, given, copied):
    tools = [{"type": "function", "function": {"name": "write"}}]
    body = chat_of(given, cache_prompt=False, tool_choice="none")
    with_tools, without = (answer(engine, body | more, says=copied) for more in ({"tools": tools}, {}))
    assert with_tools.tally.rounds <= 8 < 12 <= without.tally.rounds


SCHEMA = {
    "type": "object",
    "properties": {"blacksmith": {"type": "boolean"}, "quiz_word": {"enum": ["jumping", "vortex"]}},
    "required": ["blacksmith", "quiz_word"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("temperature", [0, 1.5])
@pytest.mark.parametrize(
    "rule", [{"grammar": saying(PANGRAM)}, {"json_schema": SCHEMA}], ids=["gbnf", "schema"]
)
def test_forced_text_is_drafted_and_the_answer_is_the_same(engine, plain, monkeypatch, rule, temperature):
    body = chat_of(temperature=temperature, seed=3, max_tokens=120, cache_prompt=False, **rule)
    drafted, expected = answer(engine, body), answer(plain, body)
    assert drafted.tokens == expected.tokens

    forced = Scout.forced
    monkeypatch.setattr(Scout, "forced", lambda self: (right := forced(self)) and right._replace(token=9))
    monkeypatch.setattr(Scout, "advance", lambda self, token: True)
    misled = answer(engine, body)
    assert misled.tokens == expected.tokens
    assert misled.tally.rounds - drafted.tally.rounds >= 10


def test_a_grammar_that_forces_endless_text_still_gets_its_answer(engine, plain):
    body = chat_of(grammar='root ::= "ab" root', max_tokens=30)
    assert answer(engine, body).tokens == answer(plain, body).tokens
