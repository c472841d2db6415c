"""`create_completion` and `create_chat_completion` behave as llama-cpp-python's own do."""

import inspect

import llama_cpp
import pytest

from eagle3_gguf import Eagle3Error, Engine
from tests.support.prompts import PROMPT

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
ASCII = dict.fromkeys(range(97, 259), -100.0)  # llama-cpp-python drops bytes that are not UTF-8.
TOOL = {
    "name": "pick",
    "parameters": {"type": "object", "properties": {"n": {"const": 4}}, "required": ["n"]},
}


@pytest.fixture(scope="module")
def llama(tiny):
    theirs = llama_cpp.Llama(
        str(tiny.target), n_threads=1, logits_all=True, chat_format="chatml", verbose=False
    )
    yield theirs
    theirs.close()


def steady(reply):
    return {key: value for key, value in reply.items() if key not in ("id", "created")}


def shape(value):
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    return [shape(each) for each in value[:1]] if isinstance(value, list) else type(value)


@pytest.mark.parametrize("name", ["create_completion", "create_chat_completion", "__call__"])
def test_arguments_have_the_same_names_order_and_defaults(name):
    ours, theirs = (
        [
            (key, [] if each.default == () else each.default)
            for key, each in inspect.signature(getattr(kind, name)).parameters.items()
        ]
        for kind in (Engine, llama_cpp.Llama)
    )
    assert ours == theirs


def no_small_ids(tokens, logits):
    logits[: 40 + len(tokens)] = logits[97:259] = -1000
    return logits


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"echo": True, "model": "mine"},
        {"logit_bias": {2: 100.0}, "max_tokens": 0},
        {"grammar": llama_cpp.LlamaGrammar.from_string("root ::= [A-Z]{5}")},
        {"logits_processor": llama_cpp.LogitsProcessorList([no_small_ids]), "logit_bias": None},
        {"stopping_criteria": llama_cpp.StoppingCriteriaList([lambda tokens, _: len(tokens) > 9])},
        {"stop": list("ABCDEFGH")},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_completion_is_the_same(planned, llama, options):
    options = {"temperature": 0, "logit_bias": ASCII} | options
    assert steady(planned("Hello", **options)) == steady(llama("Hello", **options))


def test_a_chat_is_the_same_and_so_are_the_streams(planned, llama):
    options = {"temperature": 0, "max_tokens": 20, "logit_bias": ASCII}
    ours, theirs = (each.create_chat_completion(MESSAGES, **options) for each in (planned, llama))
    assert steady(ours) == steady(theirs)
    for method, prompt in (("create_chat_completion", MESSAGES), ("create_completion", PROMPT)):
        ours, theirs = (
            list(getattr(each, method)(prompt, stream=True, **options)) for each in (planned, llama)
        )
        assert [shape(ours[index]) for index in (0, 1, -1)] == [shape(theirs[index]) for index in (0, 1, -1)]
        texts = [
            "".join(
                c["choices"][0].get("text") or c["choices"][0].get("delta", {}).get("content", "")
                for c in chunks
            )
            for chunks in (ours, theirs)
        ]
        assert texts[0] == texts[1] != ""


def test_logprobs_are_the_same(planned, llama):
    options = {"temperature": 0, "max_tokens": 6, "logit_bias": ASCII, "logprobs": 2}
    ours, theirs = (each("Hello", **options)["choices"][0]["logprobs"] for each in (planned, llama))
    assert ours.keys() == theirs.keys()
    assert (ours["tokens"], ours["text_offset"]) == (theirs["tokens"], theirs["text_offset"])
    assert ours["token_logprobs"] == pytest.approx(theirs["token_logprobs"], abs=0.02)


def test_a_named_function_comes_back_under_both_names(planned, llama):
    options = {"functions": [TOOL], "function_call": {"name": "pick"}}
    (choice,) = planned.create_chat_completion(MESSAGES, **options)["choices"]
    assert choice["message"]["function_call"] == choice["message"]["tool_calls"][0]["function"]
    assert (choice["message"]["function_call"]["name"], choice["finish_reason"]) == ("pick", "tool_calls")


def test_a_prompt_longer_than_a_batch_drafts_and_gives_logprobs(tiny, plain):
    options = {"temperature": 0, "logprobs": 1, "max_tokens": 30}
    with Engine(tiny.target, tiny.good, threads=1, batch_size=8) as engine:
        ours, expected = (each(list(range(3, 140)), **options)["choices"][0] for each in (engine, plain))
    assert ours["logprobs"]["tokens"] == expected["logprobs"]["tokens"]


def test_mistakes_raise_our_error_and_a_long_prompt_theirs_too(plain):
    with pytest.raises(ValueError, match="no room"):
        plain("x" * 5000)
    with pytest.raises(Eagle3Error, match="suffix is not supported"):
        plain("x", suffix="y")
    with pytest.raises(Eagle3Error, match="messages"):
        plain.create_chat_completion("Hi")
