"""/completion, /infill and /apply-template answer as llama-server's do, and an unknown route is logged."""

from contextlib import contextmanager

import pytest

from eagle3_gguf.bench.peer import start_peer
from tests.support.generation import greedy
from tests.support.gguf_files import edit_gguf
from tests.support.prompts import PROMPT, chat_of, saying
from tests.support.serving import Client, start_server

# llama-server can return only valid UTF-8, so answers that are compared with its own are kept to ASCII.
ASCII = {"temperature": 0, "logit_bias": [[token, False] for token in (0, 1, *range(97, 288))]}
FIM_TOKENS = {"pre": 280, "suf": 281, "mid": 282, "rep": 283, "sep": 284}
INFILL = {
    "input_prefix": "def f():\n",
    "input_suffix": "\nf()<|im_end|>",
    "prompt": "  x",
    "input_extra": [{"filename": "a.py", "text": "A = 1\n"}, {"text": "B = 2\n"}],
}


def complete(server, prompt=PROMPT, **fields):
    status, reply = server.call("/completion", {"prompt": prompt, "temperature": 0} | fields)
    assert status == 200, reply
    return reply


@contextmanager
def serving_with_fim(tiny, folder, roles):
    fields = {f"tokenizer.ggml.fim_{role}_token_id": FIM_TOKENS[role] for role in roles}
    model = edit_gguf(tiny.target, folder / "fim.gguf", fields | {"llama.context_length": 4096})
    with start_server("-m", model, "--no-draft", "-t", 1, "-c", 4096) as server:
        yield model, server


@pytest.fixture(scope="module")
def coder(tiny, tmp_path_factory):
    with serving_with_fim(tiny, tmp_path_factory.mktemp("coder"), FIM_TOKENS) as (_, server):
        yield server


def test_ollamas_suffix_fills_in_the_middle_too(coder):
    expected = coder.call(
        "/infill", {"input_prefix": "a(", "input_suffix": ")", "temperature": 0, "n_predict": 9}
    )[1]
    body = {"prompt": "a(", "suffix": ")", "stream": False, "options": {"temperature": 0, "num_predict": 9}}
    reply = coder.call("/api/generate", body)[1]
    assert (reply["response"], reply["prompt_eval_count"]) == (
        expected["content"],
        expected["tokens_evaluated"],
    )


def test_a_completion_is_the_engines_own_whole_or_streamed(server, plain):
    expected = greedy(plain, PROMPT, max_tokens=30)
    reply = complete(server, n_predict=30, return_tokens=True, n_probs=2)
    assert (reply["content"], reply["tokens"], reply["stop_type"]) == (
        expected.text,
        expected.tokens,
        "limit",
    )
    assert [entry["id"] for entry in reply["completion_probabilities"]] == expected.tokens
    with server.streaming("/completion", {"prompt": PROMPT, "temperature": 0, "n_predict": 30}) as stream:
        *chunks, last = stream
    assert "".join(chunk["content"] for chunk in chunks) == expected.text
    assert [token for chunk in chunks for token in chunk["tokens"]] == expected.tokens
    assert ({chunk["stop"] for chunk in chunks}, last["stop"], last["content"]) == ({False}, True, "")
    assert (reply["truncated"], complete(server, [9] * 1020, ignore_eos=True)["truncated"]) == (False, True)


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, "a;\n  b\n c\nd", "eos"),
        ({"stop": ["c", ";"]}, "a", "word"),
        ({"n_indent": 1}, "a;\n  b\n c\n", "limit"),
        ({"n_indent": 2}, "a;\n  b\n ", "limit"),
        ({"t_max_predict_ms": 1e-6}, "a;\n", "limit"),
        ({"t_max_predict_ms": 1e9}, "a;\n  b\n c\nd", "eos"),
    ],
)
def test_stop_words_indentation_and_time_end_an_answer(server, fields, content, stop_type):
    fields = {"grammar": saying("a;\n  b\n c\nd")} | fields
    reply = complete(server, **fields)
    assert (reply["content"], reply["stop_type"]) == (content, stop_type)
    with server.streaming("/completion", {"prompt": PROMPT} | fields) as chunks:
        assert "".join(chunk["content"] for chunk in chunks) == content


def test_several_prompts_and_choices_give_a_list(server):
    replies = complete(server, ["a", [70, "b"]], n_cmpl=2, n_predict=1)
    assert [(each["index"], each["prompt"]) for each in replies] == [(0, "a"), (1, "a"), (2, "db"), (3, "db")]


def test_llama_vim_fills_the_cache_and_then_gets_the_fields_that_it_asks_for(coder):
    extra = {
        "input_extra": [{"filename": "ring.py", "text": "q" * 300}],
        "samplers": [],
        "t_max_prompt_ms": 1,
    }
    warming = extra | {"input_prefix": "", "input_suffix": "", "n_predict": 0}
    assert [coder.call("/infill", warming)[1][key] for key in ("content", "tokens_predicted")] == ["", 0]
    fields = {"n_predict": 4, "response_fields": ["content", "timings/cache_n", "timings/none", "truncated"]}
    reply = coder.call("/infill", INFILL | extra | fields)[1]
    assert reply.keys() == {"content", "timings/cache_n", "truncated"}
    assert reply["timings/cache_n"] > 300


def test_an_infill_too_large_for_the_context_keeps_what_is_near_the_cursor(coder):
    texts = {"input_prefix": "1" * 5000 + "<", "input_suffix": ">" + "2" * 5000, "prompt": ""}
    reply = coder.call("/infill", texts | {"input_extra": [{"text": "3" * 5000}], "n_predict": 0})[1]
    assert reply["tokens_evaluated"] <= 4096 - 250
    assert all(text in reply["prompt"] for text in ("1" * 1500 + "<", ">" + "2" * 500, "3" * 1500))


@pytest.mark.parametrize(
    ("path", "body", "phrase"),
    [
        ("/infill", INFILL, "no fill-in-the-middle tokens"),
        ("/infill", {"input_prefix": ""}, "input_suffix is not valid"),
        ("/completion", {"prompt": "x" * 2000}, "exceeds the available context size"),
        ("/completion", {"prompt": []}, "The prompt is empty"),
        ("/completion", {"prompt": [999]}, "Token ids"),
        ("/completion", {"prompt": [5, [6]]}, "both token ids and lists"),
        ("/completion", {"prompt": ["a"] * 17}, "over 16 answers"),
        ("/completion", {"prompt": "a", "n_probs": 1, "post_sampling_probs": True}, "post_sampling_probs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_400_that_names_it(server, path, body, phrase):
    status, reply = server.call(path, body)
    assert status == 400
    assert phrase in reply["error"]["message"]


def test_the_applied_template_is_the_chats_prompt(server, plain):
    prompt = server.call("/apply-template", chat_of())[1]["prompt"]
    assert plain.tokenize(prompt, raw=True) == plain.tokenize("Hi")
    counted = server.call("/v1/chat/completions/input_tokens", chat_of())[1]
    assert counted["input_tokens"] == len(plain.tokenize("Hi"))


def test_an_unknown_route_is_logged_on_one_line_without_its_query(server):
    assert server.call("/v1/audio%0Aspeech?key=secret", b"This is not JSON.")[0] == 404
    assert "There is no route for POST '/v1/audio\\nspeech'." in server.log.read_text()
    assert "secret" not in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("roles", [("pre", "suf", "mid"), tuple(FIM_TOKENS)], ids=["snippets", "repository"])
def test_llama_server_gives_the_same_replies(tiny, tmp_path, llama_server, roles):
    with (
        serving_with_fim(tiny, tmp_path, roles) as (model, ours),
        start_peer(llama_server, ["-m", model, "-t", 1, "-c", 4096, "-np", 1]) as peer,
    ):
        both = ours, Client(peer.port)
        assert both[0].call("/apply-template", chat_of()) == both[1].call("/apply-template", chat_of())
        lines = {"grammar": saying("a;\n  b\n c\nd"), "logit_bias": []}
        for path, fields in (
            ("/completion", {"prompt": "Once", "return_tokens": True}),
            ("/completion", {"prompt": [70, "the<|im_end|>", 80]}),
            ("/completion", {"prompt": "Once", "stop": [";"]} | lines),
            ("/completion", {"prompt": "Once", "n_indent": 2} | lines),
            ("/completion", {"prompt": "Once"} | lines),
            ("/infill", INFILL),
            ("/infill", INFILL | {"input_prefix": "ab\n" * 700, "input_suffix": "cd\n" * 300}),
        ):
            mine, theirs = (each.call(path, ASCII | {"n_predict": 20} | fields)[1] for each in both)
            assert theirs.keys() - mine.keys() == {"id_slot"}
            for key in theirs.keys() - {"id_slot", "model", "timings", "generation_settings"}:
                assert mine[key] == theirs[key], (key, fields)
