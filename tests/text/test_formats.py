"""What trained models write is allowed and parsed, even where their templates print something else."""

import json

import numpy as np
import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.llama import template_sandbox
from eagle3_gguf.text.grammars.gbnf import MAX_GRAMMAR_CHARACTERS
from eagle3_gguf.text.grammars.schema import subschemas
from eagle3_gguf.text.tools.signature import plain_schema
from tests.support.tool_calls import accepts, calling, checker, parse, prepared, tool

TIME = tool("get_time", ["city"], city={"type": "string"}, exact={"type": "boolean"})
OSLO, JSON = ("get_time", {"city": "Oslo"}), '{"name": "get_time", "arguments": {"city": "Oslo"}}'
GRANITE, GPT_OSS, GEMMA = (
    "ibm-granite-granite-3.3-2B-Instruct",
    "openai-gpt-oss-120b",
    "google-gemma-4-31B-it",
)
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
COMMENTARY = '<|channel|>commentary to=functions.get_time <|constrain|>json<|message|>{"city": "Oslo"}'
QWEN_CALL = "<function=get_time>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
KIMI_CALL = '<|tool_call_begin|>get_time:0<|tool_call_argument_begin|>{"city": "Oslo"}<|tool_call_end|>'
GEMMA_CALL = '<|tool_call>call:get_time{city:<|"|>Oslo<|"|>}<tool_call|>'
FINAL = "<|channel|>final<|message|>"
DSML_CALL = (
    '<!function_calls>\n<!invoke name="get_time">\n<!parameter name="city" string="true">Oslo</!parameter>\n'
    "</!invoke>\n</!function_calls>"
).replace("!", "｜DSML｜")  # noqa: RUF001
MUSE_REST = '<atem:parameter name="p5">x</atem:parameter></atem:invoke>'
# Like SmolLM3's, this prints the tools and an example, but never a call.
ONLY_TOOLS = (
    "{% if tools %}{{ tools | tojson }} Use <tool_call></tool_call>.{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


@pytest.mark.parametrize(
    ("template", "answer", "expected"),
    [
        (GRANITE, f"<tool_call>[{JSON}]", ("", "", [OSLO])),
        (GRANITE, f"<|tool_call|>[{JSON}, {JSON}]", ("", "", [OSLO, OSLO])),
        (GRANITE, JSON, ("", "", [OSLO])),
        (GRANITE, '{"name": "Bob"}', ("", '{"name": "Bob"}', [])),
        ("meta-llama-Llama-3.2-3B-Instruct", JSON, ("", "", [OSLO])),
        (GEMMA, GEMMA_CALL, ("", "", [OSLO])),
        (GEMMA, GEMMA_CALL.replace("city", '"city"'), ("", "", [OSLO])),
        (GEMMA, GEMMA_CALL.replace("city", '<|"|>city<|"|>'), ("", "", [OSLO])),
        (GEMMA, f"<|channel>thought\nHm.{GEMMA_CALL}", ("Hm.", "", [OSLO])),
        (GEMMA, "So.<|channel>thought\nHm.<channel|>", ("Hm.", "So.", [])),
        (GEMMA, "<|channel><|channel>thought\nHm.<channel|>So.<channel|>", ("Hm.", "So.", [])),
        (
            GEMMA,
            'So.<|tool_call>call:get_time{exact:true,city:<|"|>"\\}\n<|"|>}<tool_call|>',
            ("", "So.", [("get_time", {"exact": True, "city": '"\\}\n'})]),
        ),
        (GPT_OSS, ANALYSIS + COMMENTARY, ("Hm.", "", [OSLO])),
        (GPT_OSS, COMMENTARY, ("", "", [OSLO])),
        (GPT_OSS, ANALYSIS + ANALYSIS + COMMENTARY, ("Hm.Hm.", "", [OSLO])),
        (
            GPT_OSS,
            f"<|channel|>commentary{ANALYSIS}<|channel|>commentary to=assistant{FINAL}So.",
            ("Hm.", "So.", []),
        ),
        (GPT_OSS, f"{ANALYSIS}{FINAL}Write to=functions.f so.", ("Hm.", "Write to=functions.f so.", [])),
        (
            GPT_OSS,
            f"{ANALYSIS}<|channel|>commentary<|message|>So.<|end|><|start|>assistant{COMMENTARY}",
            ("Hm.", "So.", [OSLO]),
        ),
        ("Qwen3-Coder", f"So.\n{QWEN_CALL}", ("", "So.", [OSLO])),
        ("Qwen3-Coder", "Write <function=other> so.", ("", "Write <function=other> so.", [])),
        (
            "Qwen3-Coder",
            QWEN_CALL.replace("</function>", "<parameter=exact>\nTrue\n</parameter>\n</function>"),
            ("", "", [("get_time", {"city": "Oslo", "exact": True})]),
        ),
        ("Kimi-K2-Thinking", f"<think>Hm.<|tool_calls_section_begin|>{KIMI_CALL}", ("Hm.", "", [OSLO])),
        ("Kimi-K2-Instruct", f"So.{KIMI_CALL}", ("", "So.", [OSLO])),
        ("deepseek-ai-DeepSeek-V3.2", f"Hm.\n\n{DSML_CALL}", ("Hm.", "", [OSLO])),
        (
            "inclusionai-ling-3.0-flash",
            "Hm.<tool_call>get_time\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value></tool_call>",
            ("Hm.", "", [OSLO]),
        ),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            '[THINK]Hm.[TOOL_CALLS]get_time[ARGS]{"city": "Oslo"}',
            ("Hm.", "", [OSLO]),
        ),
        ("mistralai-Mistral-Nemo-Instruct-2407", f"[TOOL_CALLS] [{JSON}]", ("", "", [OSLO])),
        (
            "Mistral-Small-3.2-24B-Instruct-2506",
            '[TOOL_CALLS]get_time[ARGS]{"city":"Oslo"}',
            ("", "", [OSLO]),
        ),
        ("LFM2-8B-A1B", '<|tool_call_start|>[get_time(city="Oslo")]<|tool_call_end|>', ("", "", [OSLO])),
        (
            "LFM2.5-Instruct",
            r"[get_time(city='it\'s\n\u00e9\ud83d\ude00\d', exact=False)]",
            ("", "", [("get_time", {"city": "it's\né😀\\d", "exact": False})]),
        ),
        (
            "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
            "Hm.</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_time\n"  # noqa: RUF001
            '```json\n{"city": "Oslo"}\n```',
            ("Hm.", "", [OSLO]),
        ),
    ],
)
def test_a_models_own_answer_is_allowed_and_read(plain, source, template, answer, expected):
    request, chat = prepared(source(template), tools=[TIME])
    assert accepts(plain, request, chat, answer)
    reasoning, content, calls = parse(chat, answer, np.random.default_rng(0))
    assert (reasoning, content, [(name, json.loads(text)) for name, text in calls]) == expected


@pytest.mark.parametrize(
    ("template", "opening", "rest"),
    [
        (GRANITE, "<tool_call>", f"[{JSON}, {JSON}]"),
        (GEMMA, "<|tool_call>", 'call:get_time{city:<|"|>Oslo<|"|>,exact:true}<tool_call|>'),
        ("Qwen3-Coder", "<tool_call>", f"\n{QWEN_CALL}\n<tool_call>\n{QWEN_CALL}"),
    ],
)
def test_a_call_that_is_cut_short_leaves_no_markup_in_the_content(source, template, opening, rest):
    chat = prepared(source(template), tools=[TIME])[1]
    assert {parse(chat, f"So.{opening}{rest[:end]}")[1] for end in range(len(rest))} == {"So."}


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        ("ByteDance-Seed-OSS", "<seed:think>Hm.</seed:think>7"),
        ("MiniMax-M1", "<think>Hm.</think>7"),
        ("MiniMax-M2", "Hm.\n</think>\n\n7"),
        ("MiniMax-M3", "<mm:think>Hm.</mm:think>7"),
        ("Kimi-K3", "Hm.<|close|>think<|sep|><|open|>response<|sep|>7<|close|>response<|sep|>"),
        ("Kimi-K3", "Hm.<|open|>response<|sep|>7<|close|>response<|sep|>"),
        ("Apriel-1.6-15b-Thinker-fixed", "Hm.\n[BEGIN FINAL RESPONSE]\n7"),
    ],
)
def test_reasoning_is_set_apart_without_tools_and_a_schema_applies_after_it(plain, source, template, answer):
    assert parse(prepared(source(template))[1], answer, np.random.default_rng(0)) == ("Hm.", "7", [])
    check = checker(plain, *prepared(source(template), json_schema={"const": 7}))
    assert check(answer)
    assert not check(answer.replace("7", "8"))


@pytest.mark.parametrize(
    ("template", "variables", "answer", "expected"),
    [
        ("IFM-K2-Horizon", {"reasoning_effort": "medium"}, "Hm.</ifm|think_fast>So.", ("Hm.", "So.")),
        ("IFM-K2-Horizon", {"reasoning_effort": "low"}, "Hm.</ifm|think>So.", ("Hm.", "So.")),
        (GRANITE, {"thinking": True}, "<think>Hm.</think><response>So.</response>", ("Hm.", "So.")),
        (GRANITE, {}, "<response>So.</response>", ("", "<response>So.</response>")),
    ],
)
def test_the_reasoning_marks_follow_the_prompt(source, template, variables, answer, expected):
    chat = prepared(source(template), chat_template_kwargs=variables)[1]
    assert parse(chat, answer, np.random.default_rng(0))[:2] == expected


def test_a_turn_that_the_template_leaves_unopened_must_be_opened_by_the_model(plain, source):
    messages = [*turns("user"), calling(OSLO, content="So."), {"role": "tool", "content": "Noon"}]
    request, chat = prepared(source(GEMMA), messages=messages, tools=[TIME])
    assert chat.prompt.endswith("So.<turn|>\n")
    check, answer = checker(plain, request, chat), "<|turn>model\n<|channel>thought\nHm.<channel|>Noon."
    assert check(answer)
    assert not check("<|turn>user\nThanks.")
    assert not check("")
    assert parse(chat, answer, np.random.default_rng(0)) == ("Hm.", "Noon.", [])


def test_a_template_that_prints_tools_but_no_calls_keeps_its_prompt_and_gets_calls_as_text():
    question, result = {"role": "user", "content": "Hi"}, {"role": "tool", "content": "Noon"}
    chat = prepared(ONLY_TOOLS, messages=[question, calling(OSLO), result], tools=[TIME])[1]
    call = f"<tool_call>\n{JSON}\n</tool_call>"
    assert chat.prompt == (
        f"{json.dumps([TIME])} Use <tool_call></tool_call>.[user]Hi[assistant]{call}[tool]Noon[assistant]"
    )
    assert parse(chat, call)[2] == [["get_time", '{"city": "Oslo"}']]


def turns(*roles):
    return [{"role": role, "content": f"{role}{index}"} for index, role in enumerate(roles)]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("Qwen3.5-4B", turns("system", "developer", "user"), "system\nsystem0\n\ndeveloper1<|im_end|>"),
        ("Qwen3.5-4B", turns("user", "assistant", "system", "user"), "user\nsystem2<|im_end|>"),
        ("Qwen3.5-4B", [{"role": "user", "content": "<tool_response>x</tool_response>"}], "Go on."),
        (
            GPT_OSS,
            [*turns("user"), calling(content=f"{ANALYSIS}{FINAL}So."), *turns("user")],
            f"{FINAL}\nHm.\nSo.<|end|>",
        ),
        ("Qwen3.5-4B", turns("user", "critic"), "user\ncritic1<|im_end|>"),
        (
            "Qwen3-Coder",
            [*turns("user"), calling(("get_time", '{"city": "Os')), *turns("tool")],
            "<parameter=city>\nOs\n</parameter>",
        ),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            [*turns("user"), calling(OSLO), *turns("tool", "user")],
            '[ARGS]{"city": "Oslo"}[TOOL_RESULTS]tool0[/TOOL_RESULTS]OK.[INST]user1[/INST]',
        ),
    ],
)
def test_a_conversation_gets_only_the_repairs_that_its_template_needs(source, template, messages, expected):
    assert expected in prepared(source(template), messages=messages)[1].prompt


def test_a_slow_template_is_stopped_and_no_repair_is_tried(source, monkeypatch):
    monkeypatch.setattr(template_sandbox, "MAX_SECONDS", 0.2)
    with pytest.raises(template_sandbox.TemplateLimitError, match="Send fewer messages"):
        prepared(source(GEMMA), messages=turns("user", *["assistant", "user"] * 2047))


def test_a_template_that_drops_a_message_whatever_is_done_is_refused():
    with pytest.raises(Eagle3Error, match="leaves out message 1"):
        prepared("{{ messages[-1].content }}", messages=turns("user", "user", "assistant", "user"))


@pytest.mark.parametrize(
    "faulty",
    [
        {"type": "string", "pattern": r"^[^\0]+$"},
        {"type": "number", "maximum": 1e20},
        {"type": "string", "minLength": 3, "maxLength": 1},
        {"type": "object", "required": None},
        {"$ref": "#/$defs/missing"},
        {"enum": []},
    ],
)
@pytest.mark.parametrize("template", [None, "GLM-4.7-Flash"])
def test_only_the_part_of_a_schema_that_cannot_be_compiled_is_unenforced(plain, source, template, faulty):
    odd = tool("odd", ["count", "it"], count={"type": "integer"}, it=faulty)
    value = {"number": "2", "object": "{}"}.get(faulty.get("type"), '"a"')
    call = (
        f"</think><tool_call>odd<arg_key>count</arg_key><arg_value>77</arg_value><arg_key>it</arg_key>"
        f"<arg_value>{value}</arg_value></tool_call>"
        if template
        else f'<tool_call>{{"name": "odd", "arguments": {{"count": 77, "it": {value}}}}}</tool_call>'
    )
    check = checker(plain, *prepared(source(template), tools=[odd]))
    assert check(call)
    assert not check(call.replace("77", '"x"'))


@pytest.mark.parametrize(
    "faulty",
    [
        {"type": "integer", "enum": ["a"]},
        {"allOf": [{"type": "string"}, {"type": "integer"}]},
        {"anyOf": []},
        {"$id": "urn:x", "type": "object", "properties": {"a": {"$ref": "#"}}},
    ],
)
def test_an_optional_parameter_that_cannot_be_compiled_alone_does_not_fail_the_request(plain, source, faulty):
    odd = tool("get_time", ["city"], city={"enum": ["Oslo"]}, it=faulty)
    check = checker(plain, *prepared(source("Qwen3-Coder"), tools=[odd]))
    assert check(QWEN_CALL)
    assert not check(QWEN_CALL.replace("Oslo", "Rome"))


@pytest.mark.parametrize("kind", [None, ["object", "null"], "OBJECT"])
def test_parameters_are_an_object_however_their_type_is_spelled(plain, kind):
    function = TIME["function"] | {"parameters": TIME["function"]["parameters"] | {"type": kind}}
    check = checker(plain, *prepared(ONLY_TOOLS, tools=[{"function": function}]))
    assert check(f"<tool_call>{JSON}</tool_call>")
    assert not check('<tool_call>{"name": "get_time", "arguments": null}</tool_call>')


def test_references_do_not_multiply_the_copy_of_a_schema_that_a_strict_template_gets():
    node = {"type": "object", "properties": {f"p{index}": {"$ref": "#/$defs/node"} for index in range(40)}}
    copy = plain_schema(node | {"$defs": {"node": node}})
    assert len(copy["properties"]) == 40
    assert sum(1 for _ in subschemas(copy)) < 3000


@pytest.mark.slow
@pytest.mark.parametrize("properties", [6, 100])
@pytest.mark.parametrize(
    ("template", "call"),
    [
        (None, '<tool_call>{"name": "tool127", "arguments": {"p5": "x"}}</tool_call>'),
        ("Qwen3-Coder", "<function=tool127>\n<parameter=p5>\nx\n</parameter>\n</function>"),
        (GEMMA, '<|tool_call>call:tool127{p5:<|"|>x<|"|>}<tool_call|>'),
        (GPT_OSS, f'{ANALYSIS} to=functions.tool127<|channel|>commentary json<|message|>{{"p5": "x"}}'),
        (
            "muse-glimmer",
            f' to=tool127<|message|><atem:function_calls>\n<atem:invoke name="tool127">{MUSE_REST}',
        ),
        ("meta-llama-Llama-3.2-3B-Instruct", '{"name": "tool127", "parameters": {"p5": "x"}}'),
    ],
)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_most_tools_that_a_request_may_have_are_enforced(
    plain, source, template, call, properties, choice
):
    schemas = {f"p{index}": {"type": "string"} for index in range(properties)}
    tools = [tool(f"tool{index}", [], **schemas) for index in range(128)]
    request, chat = prepared(source(template), tools=tools, tool_choice=choice)
    check = checker(plain, request, chat)
    assert check(call)
    assert not check(call.replace("p5", "\0"))
    assert parse(chat, call)[2] == [["tool127", '{"p5": "x"}']]


def test_a_response_format_keeps_what_can_be_enforced(plain):
    properties = {"a": {"type": "string", "pattern": r"^[^\0]+$"}, "b": {"type": "integer", "maximum": 1e20}}
    check = checker(plain, *prepared(ONLY_TOOLS, json_schema={"properties": properties, "required": None}))
    assert check('{"a": "x", "b": 1}')
    assert not check('{"a": 1}')


@pytest.mark.slow
def test_a_grammar_with_too_many_symbols_is_told_the_limit(plain):
    grammar = 'root ::= "' + "a" * (MAX_GRAMMAR_CHARACTERS - 11) + '"'
    with pytest.raises(Eagle3Error, match="over the limit of about 65,000 symbols"):
        checker(plain, *prepared(ONLY_TOOLS, grammar=grammar))
