"""`Engine` takes the chat template's variables, and separates reasoning if it is asked to."""

import pytest

from eagle3_gguf import Eagle3Error, Engine
from tests.support.gguf_files import edit_gguf, read_gguf
from tests.support.scripted_answers import THINKING_TEMPLATE, script_answers

WRITTEN = "<think>\nTwo and two.\n</think>\n\nFour."


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    (template := tmp_path_factory.mktemp("thinker") / "t.jinja").write_text(THINKING_TEMPLATE)
    with Engine(tiny.target, tiny.good, threads=1, chat_template_file=template) as engine:
        yield engine


def test_reasoning_stays_in_the_text_unless_it_is_separated(thinker, monkeypatch):
    script_answers(monkeypatch, *[WRITTEN] * 3)
    whole, apart = thinker.generate("Sum?"), thinker.generate("Sum?", separate_reasoning=True)
    assert (whole.reasoning, whole.text) == ("", WRITTEN)
    assert (apart.reasoning, apart.text, apart.tokens) == ("Two and two.", "Four.", whole.tokens)
    pieces = list(thinker.stream("Sum?", separate_reasoning=True))
    assert "".join(piece.reasoning for piece in pieces) == pieces[-1].result.reasoning == "Two and two."
    assert "".join(piece.text for piece in pieces) == pieces[-1].result.text == "Four."


def test_drafted_characters_count_only_the_answer(thinker, monkeypatch):
    script_answers(monkeypatch, "<think>" + "abc " * 20 + "</think>" + "abc " * 20)
    pieces = list(thinker.stream("abc " * 20, separate_reasoning=True))
    assert all(piece.drafted_characters <= len(piece.text) for piece in pieces)
    assert any(piece.drafted_characters for piece in pieces)


def test_reasoning_that_the_prompt_opened_or_that_is_cut_short(thinker, monkeypatch):
    script_answers(monkeypatch, " more.</think>Four.", "Hm.</think>Four.", WRITTEN)
    messages = [
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "content": "<think>" + "Hm, " * 40},
    ]
    results = [
        thinker.generate(iter(messages), separate_reasoning=True),
        thinker.generate(thinker.tokenize("Sum? <think>\n", raw=True), separate_reasoning=True),
        thinker.generate("Sum?", separate_reasoning=True, stop=" and"),
    ]
    assert [(each.reasoning, each.text) for each in results] == [
        ("more.", "Four."),
        ("Hm.", "Four."),
        ("Two", ""),
    ]


def test_tags_that_are_control_tokens_are_found(tiny, tmp_path, monkeypatch):
    fields, _ = read_gguf(tiny.target)
    changed = {
        "tokenizer.ggml.tokens": [*fields["tokenizer.ggml.tokens"][:-2], "[THINK]", "[/THINK]"],
        "tokenizer.ggml.token_type": [*fields["tokenizer.ggml.token_type"][:-2], 3, 3],
        "tokenizer.chat_template": "{# [THINK] #}{{ messages[-1].content }}",
    }
    script_answers(monkeypatch, *["[THINK]Hm.[/THINK]Four."] * 2)
    with Engine(edit_gguf(tiny.target, tmp_path / "t.gguf", changed), threads=1, no_draft=True) as engine:
        assert engine.generate("Sum?").text == "Hm.Four."
        apart = engine.generate("Sum?", separate_reasoning=True)
    assert (apart.reasoning, apart.text) == ("Hm.", "Four.")


def test_variables_reach_the_template_and_need_one(thinker, monkeypatch):
    prompts, off = script_answers(monkeypatch, "a", "b"), {"enable_thinking": False}
    thinker.generate("Hi", chat_template_kwargs=off)
    list(thinker.stream("Hi"))
    assert prompts == ["user: Hi\nassistant: <think></think>", "user: Hi\nassistant: "]
    assert thinker.tokenize("Hi", chat_template_kwargs=off) == thinker.tokenize(prompts[0], raw=True)
    for prompt, options in (("Hi", {"raw": True}), ([5, 6], {}), ("Hi", {"chat_template_kwargs": "{}"})):
        with pytest.raises(Eagle3Error, match="chat_template_kwargs"):
            thinker.stream(prompt, **{"chat_template_kwargs": off} | options)
