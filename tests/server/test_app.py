"""A real server answers OpenAI's official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
from scipy.special import log_softmax

from eagle3_gguf.bench.peer import start_peer
from tests.support import tiny_models
from tests.support.generation import greedy
from tests.support.prompts import PROMPT, chat_of, saying
from tests.support.serving import CHAT, COMPLETIONS, Client, start_server
from tests.support.transformers_pass import transformers_pass


def content(client, **fields):
    return client.chat.completions.create(**chat_of(**{"max_tokens": 30} | fields)).choices[0].message.content


def test_a_chat_answer_is_the_engines_with_usage_and_timings(client, plain):
    expected = greedy(plain, "Hello there")
    reply = client.chat.completions.create(**chat_of("Hello there", max_completion_tokens=60))
    type(reply).model_validate(reply.model_dump())
    assert (reply.model, reply.choices[0].message.content) == ("org/tiny", expected.text)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 60)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (
        expected.prompt_tokens,
        expected.prompt_tokens + 60,
    )
    assert reply.timings["draft_n"] >= reply.timings["draft_n_accepted"] > 0
    assert reply.timings["prompt_n"] + reply.timings["cache_n"] == expected.prompt_tokens


def test_a_stream_adds_up_to_the_same_and_ends_with_usage(client, plain):
    request = chat_of(max_tokens=60, stream=True, stream_options={"include_usage": True})
    *chunks, finish, last = client.chat.completions.create(**request)
    for chunk in (*chunks, finish, last):
        type(chunk).model_validate(chunk.model_dump())
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == greedy(plain, "Hi").text
    assert {chunk.choices[0].finish_reason for chunk in chunks} == {None}
    assert (finish.choices[0].finish_reason, last.choices, last.usage.completion_tokens) == ("length", [], 60)
    assert len({chunk.id for chunk in (*chunks, finish, last)}) == 1


def test_raw_completions_take_special_tokens_ids_lists_and_echo(client, plain):
    def texts(prompt, **fields):
        reply = client.completions.create(model="any", prompt=prompt, temperature=0, max_tokens=20, **fields)
        return [choice.text for choice in reply.choices], reply.usage.prompt_tokens

    special, other = (greedy(plain, each, max_tokens=20).text for each in ([1, 2], PROMPT))
    assert texts("<|im_start|><|im_end|>") == ([special], 2)
    assert texts([1, 2], echo=True) == (["<|im_start|><|im_end|>" + special], 2)
    assert texts([[1, 2], PROMPT], n=2) == ([special, special, other, other], 2 + len(PROMPT))
    chunks = client.completions.create(model="any", prompt=PROMPT, temperature=0, max_tokens=20, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == other


def test_seeds_repeat_and_n_choices_differ(client, plain):
    request = chat_of(max_tokens=30, temperature=1, seed=7, n=6)
    texts = [choice.message.content for choice in client.chat.completions.create(**request).choices]
    assert texts == [plain.generate("Hi", max_tokens=30, temperature=1, seed=7 + n).text for n in range(6)]
    assert len(set(texts)) == 6
    streamed = [""] * 6
    for chunk in client.chat.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts
    assert content(client, temperature=1, seed=2**63) == content(client, temperature=1, seed=2**63)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_and_its_logprobs(server, stream):
    request = chat_of(grammar=saying("a b, c. d"), stop=["", ", c."], logprobs=True)
    if stream:
        with server.streaming(CHAT, request) as chunks:
            choices = [chunk["choices"][0] for chunk in chunks]
    else:
        choices = server.call(CHAT, request)[1]["choices"]
    assert "".join(each.get("delta", each.get("message")).get("content") or "" for each in choices) == "a b"
    assert [
        entry["token"] for each in choices if each["logprobs"] for entry in each["logprobs"]["content"]
    ] == [*"a b"]
    assert choices[-1]["finish_reason"] == "stop"


def test_logprobs_are_the_models_own_at_drafted_positions_too(client, plain, tiny):
    reply = client.chat.completions.create(**chat_of(max_tokens=30, logprobs=True, top_logprobs=3))
    prompt, answer = plain.tokenize("Hi"), greedy(plain, "Hi", max_tokens=30).tokens
    expected = log_softmax(transformers_pass(tiny.folder, prompt + answer)[0], axis=1)[len(prompt) - 1 : -1]
    entries = reply.choices[0].logprobs.content
    assert [entry.id for entry in entries] == answer
    found = [[top.logprob for top in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(found, -np.sort(-expected)[:, :3], atol=0.02)
    assert (
        b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
        == reply.choices[0].message.content
    )
    older = client.completions.create(model="any", prompt=prompt, temperature=0, max_tokens=30, logprobs=1)
    np.testing.assert_allclose(older.choices[0].logprobs.token_logprobs, expected.max(axis=1), atol=0.02)


def test_biases_and_limits(client, server, plain):
    (x,), (first,) = plain.tokenize("x", raw=True), greedy(plain, "Hi", max_tokens=1).tokens
    assert (
        content(client, logit_bias={first: 0})
        == content(client)
        != content(client, logit_bias={first: False})
    )
    assert content(client, logit_bias={str(x): 100}) == content(client, logit_bias=[["x", 100]]) == "x" * 30
    assert content(client, logit_bias={str(tiny_models.EOS): 100}) == content(client, max_tokens=0) == ""
    assert content(
        client, logit_bias={str(tiny_models.EOS): 100}, extra_body={"ignore_eos": True}
    ) == content(client)
    assert server.call(CHAT, chat_of())[1]["usage"]["total_tokens"] == 1024


def test_parts_nulls_and_unknown_fields_are_taken(client, plain):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    fields = {
        "stop": None,
        "tools": None,
        "n": None,
        "user": "me",
        "extra_body": {"dry_multiplier": 0, "novel": 1},
    }
    assert content(client, text=parts, **fields) == greedy(plain, "One\nTwo", max_tokens=30).text


def test_structured_output_parses_into_a_model(client):
    class Reading(pydantic.BaseModel):
        valid: bool
        level: int = pydantic.Field(ge=0, le=99)

    reply = client.chat.completions.parse(**chat_of(response_format=Reading))
    assert isinstance(reply.choices[0].message.parsed, Reading)


def test_a_grammar_leaves_speculation_on_and_reasoning_is_set_apart(client):
    text = "the same words, " * 12
    reply = client.chat.completions.create(
        **chat_of(text, extra_body={"grammar": saying(f"<think>Hm.</think>{text}")})
    )
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("Hm.", text)
    assert reply.timings["draft_n_accepted"] > 20


def test_drafted_text_can_be_marked(server):
    request = chat_of(max_tokens=80, grammar="root ::= [a-c]*", ignore_eos=True, mark_drafts=True)
    with server.streaming(CHAT, request) as stream:
        chunks = list(stream)
    drafted = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks if chunk.get("drafted"))
    assert len(drafted) == chunks[-1]["timings"]["draft_n_accepted"] > 0


def test_many_clients_get_their_own_answers(client, plain):
    texts = [f"Question {number}" * (1 + 5 * (number % 4)) for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda text: content(client, text=text), texts))
    assert answers == [greedy(plain, text, max_tokens=30).text for text in texts]


def test_the_cache_serves_a_repeat_a_prefix_and_a_follow_up_after_another(server, plain):
    def cached(prompt, **fields):
        reply = server.call(COMPLETIONS, {"prompt": prompt, "temperature": 0, "max_tokens": 9, **fields})[1]
        assert reply["choices"][0]["text"] == greedy(plain, prompt, max_tokens=9).text
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    prompt = list(range(200, 100, -1))
    assert [cached(prompt), cached(prompt), cached(prompt[:50]), cached(list(range(77, 150)))] == [
        0,
        99,
        49,
        0,
    ]
    assert cached([*prompt, *greedy(plain, prompt, max_tokens=9).tokens, 5, 6]) == 108
    assert cached(prompt, cache_prompt=False) == 0


def test_metrics_count_acceptance_by_depth(server):
    before, timings = server.metrics(), server.call(CHAT, chat_of(max_tokens=90))[1]["timings"]
    gained = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    by_depth = [value for name, value in gained.items() if "per_pos" in name]
    assert (
        sum(by_depth)
        == gained["llamacpp:spec_decode_num_accepted_tokens_total"]
        == timings["draft_n_accepted"]
        > 0
    )
    assert by_depth == sorted(by_depth, reverse=True)
    assert gained["llamacpp:prompt_tokens_total"] == timings["prompt_n"]
    assert (gained["llamacpp:tokens_predicted_total"], gained["eagle3:answers_total/length"]) == (90, 1)


def test_the_model_is_described(client, server):
    assert (
        [model.id for model in client.models.list()]
        == [client.models.retrieve("org/tiny").id]
        == ["org/tiny"]
    )
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    props = server.call("/props")[1]
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (4, 1024)
    assert server.call("/health") == (200, {"status": "ok"})


IMAGE = [{"type": "image_url", "image_url": {"url": "file:///picture.png"}}]
NAMED = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"text": IMAGE}, "Images"),
        ({"text": "x" * 2000}, "no room for an answer"),
        ({"text": None}, "no content"),
        ({"messages": []}, "messages is not valid"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature is not valid"),
        ({"n": 17}, "n is not valid"),
        ({"max_tokens": -5}, "max_tokens"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"999": 1}}, "Token ids"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": [NAMED, NAMED]}, "given twice"),
        ({"tools": [NAMED], "grammar": saying("x")}, "can't be used with tools"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}}, "itself a schema"),
        ({"functions": [{"name": "f"}]}, "as tools"),
        ({"dynatemp_range": 0.8}, "dynatemp_range is not supported"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "not a boolean"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_mistake_gets_a_400_in_openais_shape(client, fields, phrase, stream):
    with pytest.raises(openai.BadRequestError, match=phrase) as caught:
        client.chat.completions.create(**chat_of(stream=stream, extra_body=chat_of(**fields)))
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    assert caught.value.code == ("context_length_exceeded" if "room" in phrase else None)


def test_a_failure_in_mid_stream_is_an_error_event(client):
    request = chat_of(stream=True, extra_body={"grammar": saying("abc"), "ignore_eos": True})
    with pytest.raises(openai.APIError, match="No token can come next"):
        list(client.chat.completions.create(**request))


def test_llama_servers_clients_find_what_they_read(server, tiny, llama_server):
    with start_peer(
        llama_server, ["-m", tiny.target, "-md", tiny.good, "--spec-type", "draft-eagle3", "-t", 1]
    ) as peer:
        both = server, Client(peer.port)
        for path, body in (
            ("/tokenize", {"content": "the é<|im_end|>", "with_pieces": True}),
            ("/tokenize", {"content": "<|im_end|>", "parse_special": False, "add_special": True}),
            ("/detokenize", {"tokens": [1, 70, 80, 260]}),
        ):
            assert both[0].call(path, body) == both[1].call(path, body)
        texts = set()
        for fields in (
            {},
            {"frequency_penalty": 1.5},
            {"presence_penalty": -2, "repeat_last_n": 8},
            {"repeat_penalty": 3},
            {"temperature": 1, "seed": 3, "typical_p": 0.6},
            {"temperature": 1, "seed": 3, "mirostat": 2},
        ):
            # Both sides must decode the answer, so it is kept to ASCII.
            request = chat_of(max_tokens=24, logit_bias=dict.fromkeys(range(97, 259), -100)) | fields
            ours, theirs = (each.call(CHAT, request)[1] for each in both)
            assert ours["choices"][0]["message"] == theirs["choices"][0]["message"], fields
            assert ours["timings"].keys() >= theirs["timings"].keys() >= {"draft_n", "draft_n_accepted"}
            assert ours["usage"].keys() == theirs["usage"].keys()
            texts.add(json.dumps(ours["choices"]))
    assert len(texts) == 6


def test_smollm_answers_four_clients_as_it_would_each_alone_and_calls_a_tool(smollm):
    questions = ["What is the capital of France?", "Count to ten.", "Name three fruits.", "What is 2 plus 2?"]
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    with (
        start_server("-m", smollm.model_path, "-c", 512) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="x") as client,
    ):
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda text: content(client, text=text), questions))
        reply = client.chat.completions.create(
            **chat_of("Weather in Paris?", tools=tools, tool_choice="required")
        )
    assert answers == [greedy(smollm, text, max_tokens=30).text for text in questions]
    assert "Paris" in answers[0]
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"city": "Paris"}
