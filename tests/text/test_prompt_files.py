"""A prompt file's format follows from its suffix and from whether it parses as JSON."""

import codecs
import json
import random

import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.text.prompt_files import read_prompts

HI = [{"role": "user", "content": "Hi"}]
WHY = [{"role": "user", "content": "Why?"}]


@pytest.fixture
def read(tmp_path):
    """Returns a function that saves text under a name, and returns the prompts that are read from it."""

    def save_and_read(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return [case.prompt for case in read_prompts(tmp_path / name)]

    return save_and_read


@pytest.mark.parametrize("name", ["p.jsonl", "p.json", "p.txt"])
def test_json_lines_of_message_arrays_are_conversations(read, name):
    assert read(name, f"{json.dumps(HI)}\n{json.dumps(WHY)}\n") == [HI, WHY]
    assert read(name, json.dumps(HI)) == [HI]


def test_rows_with_a_role_and_a_prompt_are_not_one_conversation(read):
    assert read("p.json", '[{"role": "user", "text": "a"}, {"role": "user", "text": "b"}]') == ["a", "b"]


@pytest.mark.parametrize("name", ["p.json", "p.jsonl", "P.JSON"])
def test_an_array_of_strings_is_prompts_under_a_json_suffix(read, name):
    assert read(name, '["a", "b"]') == ["a", "b"]


@pytest.mark.parametrize(
    "lines", [["[1] What is this?", "And this?"], ['["a", "b"]'], ['"Hi"', "12"], ["[]"], ["{}"], ["[{}]"]]
)
def test_text_that_holds_no_json_rows_stays_text(read, caplog, lines):
    assert read("p.txt", "\n".join(lines)) == lines
    assert not caplog.text


@pytest.mark.parametrize(
    "lines",
    [
        ['{"a": 1} is valid JSON?', "Why?"],
        ['{"a": 1}', "Explain that."],
        ['{ "a": 1 }'],
        ["[", '{"prompt": "cut short"},'],
    ],
)
def test_text_that_only_starts_like_json_is_text_with_a_warning(read, caplog, lines):
    assert read("p.txt", "\n".join(lines)) == lines
    assert "p.txt starts like JSON" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "pattern"),
    [
        ("p.jsonl", "\n", "no prompts"),
        ("p.txt", " \n", "no prompts"),
        ("p.json", "[]", "no prompts"),
        ("p.jsonl", "Plain text", "Line 1 of .* not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"x": 1}', "Line 2 of .* has no prompt"),
        ("p.txt", '{"prompt": "a"}\n{"question": "b"}', "Line 2 of .* has no prompt"),
        ("p.json", '["a", 7]', "Item 2 of .* has no prompt"),
        ("p.json", '["a"], "rows": ["b"]', "not valid JSON .*column 6 "),
        ("p.json", '["a" "b"]', "line 1 column 6 "),
        ("p.json", '[\n  "a"\n  "b"\n]', "line 3 column 3 "),
        ("p.json", '{"prompt": "a"}\n\n  {"prompt" "b"}', "Line 3 of .*column 13 "),
        ("p.jsonl", '{"prompt": "a"\n{"prompt": "b"}', "Line 1 of .*column 15 "),
        ("p.json", "[" * 5000, "nests over"),
        ("p.txt", "a\0b", "NUL"),
    ],
    ids=range(14),
)
def test_a_bad_file_is_refused_with_its_cause_and_place(read, name, text, pattern):
    with pytest.raises(Eagle3Error, match=pattern):
        read(name, text)


def test_a_file_over_the_limit_is_refused(tmp_path):
    (tmp_path / "p.txt").write_text("abcd")
    assert len(read_prompts(tmp_path / "p.txt", 4)) == 1
    with pytest.raises(Eagle3Error, match="over the limit"):
        read_prompts(tmp_path / "p.txt", 3)


def random_text(rng):
    """Returns one line that starts and ends with a letter, and is full of JSON's own punctuation."""
    return "a" + "".join(rng.choices('{}[]",:\\ \t\u2028\x85é字😀b', k=rng.randrange(12))) + "z"


def random_row(rng):
    """Returns a row in any documented form, and the task and prompt that it stands for."""
    text = random_text(rng)
    messages = [{"role": "user", "content": text}]
    return rng.choice(
        [
            ({"task": "a", "prompt": text}, ("a", text)),
            ({"id": 1, "text": text}, ("prompts", text)),
            ({"category": "writing", "turns": [text, "second"]}, ("chat", text)),
            ({"category": "rag", "messages": messages}, ("rag", messages)),
            ({"conversations": [{"from": "human", "value": text}]}, ("prompts", messages)),
            ([{"role": "user", "content": [{"type": "text", "text": text}]}], ("prompts", messages)),
        ]
    )


def random_file(rng):
    """Returns a file's name, its lines, and the tasks and prompts that it holds."""
    count, layout = rng.randint(1, 4), rng.choice(["text", "lines", "array"])
    if layout == "text":
        lines = [random_text(rng) for _ in range(count)]
        return rng.choice(["p.txt", "p"]), lines, [("prompts", line) for line in lines]
    rows, expected = zip(*(random_row(rng) for _ in range(count)), strict=True)
    style = {"ensure_ascii": rng.random() < 0.5}
    if layout == "lines":
        lines = [json.dumps(row, **style) for row in rows]
    else:
        lines = json.dumps(rows, indent=rng.choice([None, 2, "\t"]), **style).split("\n")
    return rng.choice(["p.json", "p.jsonl", "P.JSONL", "p.ndjson", "p.txt", "p"]), lines, list(expected)


def test_prompts_are_the_same_however_the_file_is_saved(tmp_path):
    rng = random.Random(0)
    for _ in range(1000):
        name, lines, expected = random_file(rng)
        newline = rng.choice(["\n", "\r\n", "\r"])
        padding = ["", " ", newline, f" {newline}\t"]
        text = newline.join(rng.choice(padding) + line + rng.choice(padding) for line in lines)
        mark, encoding = rng.choice(
            [
                (b"", "utf-8"),
                (codecs.BOM_UTF8, "utf-8"),
                (codecs.BOM_UTF16_LE, "utf-16-le"),
                (codecs.BOM_UTF16_BE, "utf-16-be"),
            ]
        )
        (tmp_path / name).write_bytes(mark + text.encode(encoding))
        assert [(case.task, case.prompt) for case in read_prompts(tmp_path / name)] == expected, (name, text)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_no_byte_order_mark_is_refused_by_name(tmp_path, encoding):
    for text in ("Hello", "Héllo\n"):
        (tmp_path / "p.txt").write_bytes(text.encode(encoding))
        with pytest.raises(Eagle3Error, match="UTF-16 with no byte-order mark"):
            read_prompts(tmp_path / "p.txt")
