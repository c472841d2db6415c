"""Reasoning and tool calls are enforced and parsed, in published templates."""

import json
import re

import jsonschema
import numpy as np
import openai
import pytest

from eagle3_gguf import Engine
from eagle3_gguf.api.openai.requests import ChatRequest
from eagle3_gguf.api.service import Defaults, Service
from eagle3_gguf.bench.peer import start_peer
from eagle3_gguf.llama.chat_template import CHATML
from eagle3_gguf.text.patterns import MARK
from tests.support import tiny_models
from tests.support.gguf_files import edit_gguf, read_gguf
from tests.support.prompts import chat_of
from tests.support.serving import start_server
from tests.support.tool_calls import WRITE, accepts, parse, prepared, tool

HERMES, XML, LLAMA, OPEN_XML = (
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "meta-llama-Llama-3.2-3B-Instruct",
    "Qwen3.5-4B",
)


FINITE = [
    tool(
        "weather",
        ["unit", "days"],
        unit={"enum": ["c", "f"]},
        days={"type": "integer", "minimum": 1, "maximum": 9},
    ),
    tool("greet.all", ["name"], name={"type": "string", "maxLength": 6}, loud={"type": "boolean"}),
    tool("now", []),
]
AWKWARD = [
    "",
    " ",
    "\n",
    '"',
    "\\",
    "}",
    "{",
    "é😀",
    "</tool_call>",
    "<tool_call>",
    "</parameter>x",
    "12",
    "a b",
]


def written(template, arguments):
    if template in (XML, OPEN_XML):
        values = {key: each if isinstance(each, str) else json.dumps(each) for key, each in arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"<tool_call>\n<function=write>\n{parameters}</function>\n</tool_call>"
    call = json.dumps(
        {"name": "write", "parameters" if template == LLAMA else "arguments": arguments}, ensure_ascii=False
    )
    return call if template == LLAMA else f"<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize("template", [HERMES, XML, LLAMA, OPEN_XML, None])
def test_any_answer_passes_the_grammar_and_is_read_back_however_it_is_cut(plain, source, template):
    request, chat = prepared(source(template), tools=[WRITE], parallel_tool_calls=True)
    random = np.random.default_rng(0)
    for _ in range(60):
        calls = []
        for _ in range(random.integers(2 if template == LLAMA else 3)):
            text = "".join(random.choice(AWKWARD, random.integers(5)))
            optional = {"count": -3, "note": [None, "12", "x"][random.integers(3)], "tags": [text, "]"]}
            calls.append(
                {"text": text} | {key: each for key, each in optional.items() if random.random() < 0.5}
            )
        thinks = template == OPEN_XML or (template == HERMES and random.random() < 0.5)
        reasoning = f"I might use {'<tool_call>' * (template == HERMES)} or <think>." * thinks
        content = "" if calls and template == LLAMA else random.choice(["", "1 < 2 <tool", '{"name": "Bob"}'])
        answer = (
            "<think>\n" * (thinks and template == HERMES) + f"{reasoning}\n</think>\n\n" * thinks + content
        )
        answer += "\n" * bool(content and calls) + "\n".join(written(template, each) for each in calls)

        assert accepts(plain, request, chat, answer), answer
        found = parse(chat, answer, random)
        assert found[:2] == (reasoning, content)
        assert [(name, json.loads(text)) for name, text in found[2]] == [("write", each) for each in calls]
        cut_short = answer[: random.integers(len(answer) + 1)]
        assert parse(chat, cut_short, random) == parse(chat, cut_short)


def test_in_the_xml_form_a_call_ends_reasoning_and_takes_any_order(plain, source):
    request, chat = prepared(source(OPEN_XML), tools=[WRITE])
    answer = "Let me see.\n" + written(XML, {"tags": [], "count": 2, "text": "x"})
    assert accepts(plain, request, chat, answer)
    assert parse(chat, answer, np.random.default_rng(0)) == (
        "Let me see.",
        "",
        [["write", '{"tags": [], "count": 2, "text": "x"}']],
    )


@pytest.mark.parametrize("template", [HERMES, XML])
@pytest.mark.parametrize("spare", [0, 9])
def test_references_are_followed_and_optional_parameters_may_come_last(plain, source, template, spare):
    properties = {f"spare{index}": {"type": "null"} for index in range(spare)}
    properties |= {
        "tags": {"type": "array", "items": {"$ref": "#/$defs/all/properties/text"}},
        "text": {"enum": ["x", "y"]},
    }
    parameters = {"$ref": "#/$defs/all", "$defs": {"all": {"properties": properties, "required": ["text"]}}}
    both = prepared(source(template), tools=[{"function": {"name": "write", "parameters": parameters}}])
    assert accepts(plain, *both, written(template, {"text": "x", "tags": ["y"]}))
    assert not accepts(plain, *both, written(template, {"text": "x", "tags": ["z"]}))
    assert not accepts(plain, *both, written(template, {"tags": []}))


@pytest.mark.parametrize("template", [HERMES, XML, LLAMA])
def test_the_grammar_refuses_wrong_calls(plain, source, template):
    right = written(template, {"text": "x"})
    free, forced = (
        prepared(source(template), tools=[WRITE], tool_choice=each) for each in ("auto", "required")
    )
    single = prepared(source(template), tools=[WRITE], parallel_tool_calls=False)
    assert all(accepts(plain, *each, right) for each in (free, forced, single))
    assert not accepts(plain, *forced, "Hello")
    assert not accepts(plain, *forced, right.replace("write", "wipe"))
    assert not accepts(plain, *single, f"{right}\n{right}")
    for wrong in ({"count": 1}, {"text": "x", "count": "many"}, {"text": "x", "other": 1}):
        assert not accepts(plain, *free, written(template, wrong))


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (None, "<think>Hm.</think>Yes."),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "Hm.\n</think>\n\nYes."),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        ),
        ("google-gemma-4-31B-it", "<|channel>thought\nHm.\n<channel|>Yes."),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]Yes."),
    ],
)
def test_reasoning_is_set_apart_unless_asked_otherwise(plain, source, template, answer):
    random = np.random.default_rng(0)
    assert parse(prepared(source(template))[1], answer, random) == ("Hm.", "Yes.", [])
    assert parse(prepared(source(template), reasoning_format="none")[1], answer, random) == ("", answer, [])
    with_schema = prepared(source(template), json_schema={"const": 7})
    assert accepts(plain, *with_schema, answer.replace("Yes.", "7")) == (template is not None)
    assert not accepts(plain, *with_schema, answer)


@pytest.mark.parametrize("template", [HERMES, XML, LLAMA, None])
def test_a_required_or_named_call_is_enforced_on_a_random_model(tiny, source, tmp_path, template):
    (file := tmp_path / "template.jinja").write_text(source(template), encoding="utf-8")
    flags = ["-m", tiny.target, "-md", tiny.good, "-t", 1, "-c", 4096, "--chat-template-file", file]
    schemas, called = {each["function"]["name"]: each["function"]["parameters"] for each in FINITE}, set()
    with (
        start_server(*flags, "--reasoning", "off") as server,
        openai.OpenAI(base_url=server.url, api_key="x") as client,
    ):
        for seed, name in enumerate([None, None, *schemas]):
            choice = {"type": "function", "function": {"name": name}} if name else "required"
            request = chat_of(
                tools=FINITE, tool_choice=choice, parallel_tool_calls=False, seed=seed, temperature=1
            )
            (whole,) = client.chat.completions.create(**request).choices
            with client.chat.completions.stream(**request) as stream:
                (streamed,) = stream.get_final_completion().choices
            for each in (whole, streamed):
                (call,) = each.message.tool_calls
                assert (each.finish_reason, each.message.content) == ("tool_calls", None)
                assert call.function.name == (name or whole.message.tool_calls[0].function.name)
                assert call.function.arguments == whole.message.tool_calls[0].function.arguments
                jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
                called.add(call.id)
        request["messages"] += [whole.message, {"role": "tool", "tool_call_id": call.id, "content": "Noon"}]
        follow_up = client.chat.completions.create(**request | {"tool_choice": "none", "max_tokens": 5})
        assert ("template's own prompt" in server.log.read_text()) == (template is not None)
    assert len(called) == 10
    assert (follow_up.choices[0].finish_reason, follow_up.choices[0].message.tool_calls) == ("length", None)


def scripted_message(tiny, template, folder, markers, answer):
    """Makes `markers` control tokens of the tiny model, has it write `answer`, and returns the reply."""
    fields, count = read_gguf(tiny.target)[0], len(markers)
    fields["tokenizer.ggml.tokens"][-count:], fields["tokenizer.ggml.token_type"][-count:] = (
        markers,
        [3] * count,
    )
    target = edit_gguf(tiny.target, folder / "control.gguf", fields | {"tokenizer.chat_template": template})
    with Engine(target, no_draft=True, threads=1, ctx_size=2048) as engine:
        script = engine.prompter.split(answer + "<|im_end|>")
        assert sum(token >= tiny_models.VOCABULARY - count for token in script) == sum(
            map(answer.count, markers)
        )

        def follow_script(tokens, logits):
            logits[script[len(tokens) - reply.sequences[0].prompt_length]] += 100
            return logits

        reply = Service(engine.prompter, "x", Defaults()).chat(
            ChatRequest(**chat_of(tools=[WRITE])), follow_script
        )
        while not reply.sequences[0].ended:
            engine.advance(reply.sequences)
        return reply.whole([[reply.sequences[0].take_piece()]])["choices"][0]["message"]


def test_markers_that_are_control_tokens_reach_the_parser(tiny, source, tmp_path):
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    answer = "<think>Hm.</think>On it.\n" + written(HERMES, {"text": "x"})
    message = scripted_message(tiny, source(HERMES), tmp_path, markers, answer)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "On it.")
    assert message["tool_calls"][0]["function"] == {"name": "write", "arguments": '{"text": "x"}'}


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (
            "google-gemma-4-31B-it",
            '<|channel>thought\nHm.<channel|><|tool_call>call:write{text:<|"|>x<|"|>}<tool_call|>',
        ),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.write <|constrain|>json<|message|>{"text": "x"}',
        ),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            '[THINK]Hm.[/THINK][TOOL_CALLS]write[ARGS]{"text": "x"}',
        ),
    ],
    ids=["gemma", "gpt-oss", "mistral"],
)
def test_each_formats_own_control_tokens_reach_the_parser(tiny, source, tmp_path, template, answer):
    # llama.cpp takes <|end|> for the end of an answer, unless the vocabulary has these two as well.
    markers = sorted({*re.findall(MARK + r"|\[/THINK\]", answer), "<|return|>", "<|call|>"})
    message = scripted_message(tiny, source(template), tmp_path, markers, answer)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", None)
    assert message["tool_calls"][0]["function"] == {"name": "write", "arguments": '{"text": "x"}'}


HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Write é"}, {"type": "text", "text": "twice."}]},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {
                "id": "c1",
                "type": "function",
                "function": {"name": "write", "arguments": '{"text":"é","count":2}'},
            }
        ],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "Done"},
]


@pytest.mark.parametrize("template", [HERMES, XML, LLAMA, OPEN_XML])
def test_tools_and_their_results_make_llama_servers_prompt(tiny, source, llama_server, tmp_path, template):
    (file := tmp_path / "template.jinja").write_text(source(template), encoding="utf-8")
    fields = {
        "messages": HISTORY,
        "tools": [WRITE, *FINITE],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    with start_peer(llama_server, ["-m", tiny.target, "--chat-template-file", file]) as peer:
        theirs = peer.post("/apply-template", fields)["prompt"]
    assert prepared(source(template), **fields)[1].prompt == theirs.removeprefix(
        "<|im_start|>" * (template == LLAMA)
    )


def test_a_template_without_tools_is_told_of_them_in_plain_turns():
    prompt = prepared(CHATML, messages=HISTORY, tools=[WRITE])[1].prompt
    assert prompt.startswith(
        "<|im_start|>system\nBe brief.\n\nYou can call these tools:\n" + json.dumps(WRITE["function"])
    )
    assert prompt.endswith(
        f"<|im_start|>assistant\n{written(HERMES, {'text': 'é', 'count': 2})}<|im_end|>\n"
        "<|im_start|>user\n<tool_response>\nDone\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("template", [HERMES, XML, None])
def test_a_model_that_may_not_call_tools_is_not_shown_them(source, template):
    tools = [{"type": "function", "function": {"name": "unusual_name"}}]
    shown, hidden = (
        prepared(source(template), tools=tools, tool_choice=each)[1] for each in ("auto", "none")
    )
    assert "unusual_name" in shown.prompt
    assert hidden.prompt == prepared(source(template), tools=[])[1].prompt
