"""Prompts are read from each format of prompt file."""

import json

import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.text.prompt_files import read_prompts


def test_prompt_files_in_each_form(tmp_path):
    rows = [
        {"task": "a", "prompt": "one\u2028two"},
        {"category": "writing", "turns": ["first", "second"]},
        {"messages": [{"role": "user", "content": "Hi"}]},
    ]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "p.jsonl").write_bytes(text.encode("utf-8-sig"))
    cases = [(case.task, case.prompt) for case in read_prompts(tmp_path / "p.jsonl")]
    assert cases == [("a", "one\u2028two"), ("chat", "first"), ("prompts", rows[2]["messages"])]
    (tmp_path / "p.txt").write_bytes("One\r\n\r\nTwo\r\n".encode("utf-16"))
    assert [case.prompt for case in read_prompts(tmp_path / "p.txt")] == ["One", "Two"]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [("\n", "no prompts"), ('{"prompt": "a"}\n{"x": 1}', "Line 2"), ("{", "not valid JSON")],
)
def test_bad_prompt_files(tmp_path, text, phrase):
    (tmp_path / "p.jsonl").write_text(text)
    with pytest.raises(Eagle3Error, match=phrase):
        read_prompts(tmp_path / "p.jsonl")


def test_a_line_of_text_that_opens_with_a_bracket_is_text(tmp_path):
    (tmp_path / "p.txt").write_text("[1] What is this?\rAnd this?")
    assert [case.prompt for case in read_prompts(tmp_path / "p.txt")] == ["[1] What is this?", "And this?"]
