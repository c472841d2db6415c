"""Every chat template that llama.cpp ships is printed, parsed, and compared with transformers' rendering."""

import json
import re
from dataclasses import replace
from datetime import date

import jsonschema
import numpy as np
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from eagle3_gguf.api.request_grammar import grammar_of
from eagle3_gguf.llama.chat_template import date_variables
from eagle3_gguf.text.grammars.matcher import Vocabulary
from eagle3_gguf.text.patterns import shared_start
from tests.support import llama_source
from tests.support.tool_calls import WRITE, calling, checker, parse, prepared, tool, writer_of

# These are not templates for a chat.
NOT_FOR_CHAT = {
    "MiniMaxAI-MiniMax-Music3-tts",
    "Qwen3-ASR",
    "Zyphra-ZONOS3-Mini-tts",
    "google-translategemma-4b-it",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
}
# These know nothing of tools, so they get our prompt and the Hermes format.
TAUGHT = {
    "HuggingFaceTB-SmolLM3-3B",  # The template in the model's own files does print tools.
    "google-gemma-2-2b-it",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
}
# These have a format of their own, but print no tools, so they get our prompt with that format.
NO_PROMPT = {
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
}
# These never print a call, so test_formats.py has what their models write.
NO_CALLS = {
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "ibm-granite-granite-3.3-2B-Instruct",
}
# transformers cannot render these with tools, so our own rendering stands in for it.
NOT_IN_TRANSFORMERS = {
    "Kimi-K2-Instruct",
    "Kimi-K2-Thinking",
    "fireworks-ai-llama-3-firefunction-v2",
    "llama-cpp-deepseek-r1",
}
TEXT_ARGUMENTS = {"meetkai-functionary-medium-v3.2"}
# These print an answer's text after its calls, where the grammar allows nothing, or in a turn of its own.
TEXT_ELSEWHERE = {
    "LFM2.5-VL",
    "NVIDIA-Nemotron-Nano-v2",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "google-gemma-4-31B-it",
    "llama-cpp-deepseek-r1",
    "llm-jp-llm-jp-4.1-8b-thinking",
    "openai-gpt-oss-120b",
}
# A model stops at one of these tokens, so the rest of a printed turn is not part of its answer.
ENDING = re.compile(
    r"""<\|(im_end|eot_id|eom_id|eot|call|calls|return|end_of_text|end_of_msg|role_end|END_OF_TURN_TOKEN)\|>
      | <\|ifm\|im_end\|> | <\|tool_response> | <turn\|> | <\|content_model_end_sampling\|>
      | <seed:eos> | <sep>
      | <.end.of.sentence.> | <end_of_sentence> | \[e~\[ | <SPECIAL_12> | </assistant> | <.hy_eos:opensource.>
      | <\|assistant_end\|> | <\|message_sep\|>\n\n\Z | \n<\|end\|>\n | <\|START_OF_TURN_TOKEN\|> | \Z""",
    re.VERBOSE,
)

TEMPLATES = sorted(
    {path.stem for path in (llama_source.fetch_sources() / "models/templates").glob("*.jinja")} - NOT_FOR_CHAT
)
QUICK = {"GLM-4.6", "google-gemma-4-31B-it", "Mistral-Small-3.2-24B-Instruct-2506", "openai-gpt-oss-120b"}


def sweep(*exceptions):
    names = [name for name in TEMPLATES if not any(name in each for each in exceptions)]
    slow = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("name", slow)


def described(**schema):
    return {**schema, "description": "It."}


EDIT = tool(
    "write_all",
    ["path"],
    path=described(type="string"),
    line=described(type="integer"),
    force=described(type="boolean"),
    mode=described(type="string", enum=["add", "put"]),
    words=described(type="array", items={"type": "string"}),
    where=described(
        type="object",
        properties={"id": described(type="string"), "x": described(type="number")},
        additionalProperties={"type": "string"},
    ),
)
# One name starts with the other, and `strict` is a field that only the template has any use for.
TOOLS = [{"type": "function", "function": tool("write", [])["function"] | {"strict": True}}, EDIT]
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Do it."}]
TEXTS = ["12", "a b", "é😀", "1 < 2, {x}", "two\nlines", "[0]: y=(z)", "true"]


def reference(source, name, messages, *, prompt=True):
    """Returns what transformers renders, given the variables that we add."""
    if name in TEXT_ARGUMENTS:
        messages = json.loads(json.dumps(messages))
        for call in (call["function"] for each in messages for call in each.get("tool_calls", ())):
            call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
    if name in NOT_IN_TRANSFORMERS:
        variables = {"tools": TOOLS, "functions": json.dumps(TOOLS)}
        return writer_of(source(name))._template.try_render(messages, variables, generation_prompt=prompt)
    variables = {"enable_thinking": True, "bos_token": "", "eos_token": "", **date_variables(date.today())}
    return render_jinja_template([messages], TOOLS, None, source(name), False, False, prompt, **variables)[0][
        0
    ]


def test_the_exceptions_name_templates_that_exist():
    exceptions = TAUGHT | NO_PROMPT | NO_CALLS | NOT_IN_TRANSFORMERS | TEXT_ARGUMENTS | TEXT_ELSEWHERE | QUICK
    assert exceptions < set(TEMPLATES)


@sweep()
def test_the_prompt_is_the_templates_own_wherever_it_has_one(source, name):
    support = writer_of(source(name)).tool_support
    assert (support.form is None, support.prints_tools) == (name in TAUGHT, name not in TAUGHT | NO_PROMPT)
    assert support.prints_calls == (name not in TAUGHT | NO_CALLS)
    assert ("template's own prompt" in support.describe()) == support.prints_tools
    prompt = prepared(source(name), messages=QUESTION, tools=TOOLS)[1].prompt
    if not support.prints_tools:
        assert "You can call these tools" in prompt
        return
    assert prompt == reference(source, name, QUESTION)
    if support.prints_calls:
        call = calling(("write_all", {"path": "é", "line": 2}), reasoning_content="")
        result = {"role": "tool", "tool_call_id": "abcdefgh0", "name": "write_all", "content": "Done"}
        history = [QUESTION[1], call, result]
        assert prepared(source(name), messages=history, tools=TOOLS)[1].prompt == reference(
            source, name, history
        )


def random_call(random):
    text = str(random.choice(TEXTS))
    optional = {
        "line": -3,
        "force": True,
        "mode": "put",
        "words": [text, "]"],
        "where": {"id": text, "x": 0.5},
    }
    arguments = {"path": text} | {key: each for key, each in optional.items() if random.random() < 0.5}
    return ("write", {}) if random.random() < 0.2 else ("write_all", arguments)


def printed_answer(source, name, chat, message):
    """Returns the text that the model must write for the template to print `message`."""
    prompt, whole = (
        reference(source, name, messages, prompt=len(messages) == 2).partition("Do it.")[2]
        for messages in (QUESTION, [*QUESTION, message])
    )
    tags = chat.reasoning.marks
    if whole.startswith(prompt):
        answer = whole.removeprefix(prompt)
    elif "Action:" in prompt:  # Command R+ has an instruction before its answer, but not in the history.
        answer = whole.partition("<|CHATBOT_TOKEN|>")[2]
    else:  # The prompt opens or closes reasoning, and the history does so in another way.
        answer = whole[len(shared_start(list(prompt.rpartition(tags.start)[0]), list(whole))) :]
        answer = answer.lstrip().removeprefix(tags.start)
        answer = answer if chat.reasoning.is_open else answer.partition(tags.end)[2]
    return (
        tags.end * (chat.reasoning.is_open and tags.end not in answer)
        + answer[: ENDING.search(answer).start()]
    )


@sweep(TAUGHT, NO_CALLS)
def test_what_a_template_prints_passes_the_grammar_and_is_read_back(plain, source, name):
    random = np.random.default_rng(0)
    request, chat = prepared(source(name), messages=QUESTION, tools=TOOLS)
    free = checker(plain, request, chat)
    forced = checker(plain, *prepared(source(name), messages=QUESTION, tools=TOOLS, tool_choice="required"))
    several = chat.form.syntax.between and "gpt-oss" not in name
    for count in (0, 1, 1, 1, *[2, 3] * bool(several)):
        calls = [random_call(random) for _ in range(count)]
        content = "On it." if not count or (random.random() < 0.5 and name not in TEXT_ELSEWHERE) else ""
        thought = "I <b>think</b>." * (random.random() < 0.7)
        answer = printed_answer(
            source, name, chat, calling(*calls, content=content, reasoning_content=thought)
        )

        reasoning, text, found = parse(chat, answer)
        assert [(each, json.loads(arguments)) for each, arguments in found] == calls, answer
        assert (reasoning, text.strip()) == (thought * (thought in answer), content * (content in answer)), (
            answer
        )
        assert parse(chat, answer, random) == (reasoning, text, found), answer
        assert free(answer), answer
        assert text or forced(answer), answer
        assert count or not forced(answer), answer
        if "-3" in answer:
            assert not free(answer.replace("-3", "x")), answer
        cut_short = answer[: random.integers(len(answer))]
        assert parse(chat, cut_short, random) == parse(chat, cut_short), cut_short


@sweep()
def test_whatever_the_grammar_allows_is_read_as_valid_calls(plain, source, name):
    properties = {"unit": {"enum": ["c", "f"]}, "days": {"type": "integer"}, "hot": {"type": "boolean"}}
    tools = [tool("get", []), tool("get_all", ["unit"], **properties)]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    request, chat = prepared(source(name), tools=tools, tool_choice="required")
    # Random tokens would never close the reasoning, so the answer starts after it.
    chat = replace(chat, reasoning=replace(chat.reasoning, is_open=False, is_expected=False))
    model, random = plain.prompter.model, np.random.default_rng(2)
    start = Vocabulary(model, {}).matcher(grammar_of(request, chat))
    for _ in range(6):
        matcher, tokens = start.copy(), []
        while (token := int(random.choice(np.flatnonzero(~matcher.forbidden())))) not in model.ending_tokens:
            matcher.accept(token)
            tokens.append(token)
        _, content, calls = parse(chat, answer := plain.prompter.detokenize(tokens), random)
        assert calls, answer
        assert not content.strip(), answer
        for called, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[called])


def random_history(random):
    """Returns messages in any order, and the words that the prompt must hold."""
    messages, words = [], []

    def word():
        words.append(f"word{len(words)}w")
        return words[-1]

    for _ in range(random.integers(1, 7)):
        role = random.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "tool"])
        if role != "calls":
            messages.append({"role": str(role), "content": word() if random.random() < 0.85 else ""})
            continue
        spellings = ('{"text": "%s"}', '{"text": "%s"}', '{"text": "%s')
        calls = [("write", random.choice(spellings) % word()) for _ in range(random.integers(1, 3))]
        extras = {key: "So." for key in ("content", "reasoning_content") if random.random() < 0.3}
        messages.append(calling(*calls, **extras))
        for call in messages[-1]["tool_calls"]:
            call["id"] = f"call_{random.integers(1 << 60)}"
        results = messages[-1]["tool_calls"][:: random.choice([1, -1])][random.random() < 0.2 :]
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": word()} for call in results]
    return messages, words


@sweep()
def test_no_order_of_messages_is_refused_or_loses_one(source, name):
    random = np.random.default_rng(1)
    for _ in range(40):
        messages, words = random_history(random)
        prompt = prepared(source(name), messages=messages, tools=[WRITE] * (random.random() < 0.7))[1].prompt
        assert [word for word in words if word not in prompt] == [], messages
        assert "eagle3" not in prompt


ODD_SCHEMAS = {
    "type": "object",
    "required": None,
    "$defs": {"tree": {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}}},
    "properties": {
        "a": {"type": "string", "pattern": r"^[^\0]+$"},
        "b": {"type": "integer", "maximum": 1e20},
        "c": {"type": ["string", "null"]},
        "d": {"anyOf": [{"type": "array"}, {"$ref": "#/$defs/tree"}]},
        "e": True,
        "f": {"$ref": "elsewhere.json"},
        "h": {"type": "string", "minLength": -1, "maxLength": 2**63},
        "i/ é": {"type": "string", "maxLength": 2**31 - 1},
        "g": {"type": "text", "enum": None},
    },
}


@sweep()
def test_no_schema_of_a_tool_fails_the_request(plain, source, name):
    tools = [{"function": {"name": "odd_one", "parameters": ODD_SCHEMAS}}, {"function": {"name": "bare_one"}}]
    request, chat = prepared(source(name), tools=tools)
    assert "odd_one" in chat.prompt
    assert "bare_one" in chat.prompt
    assert checker(plain, request, chat)(chat.reasoning.marks.end * chat.reasoning.is_open + "Hello")
