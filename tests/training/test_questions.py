"""Prompts become the questions that the target answers for training."""

import json

import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.text.prompt_files import PromptCase, read_prompts
from eagle3_gguf.text.prompter import Prompter
from eagle3_gguf.training import questions
from tests.support.prompts import random_cases


def test_a_template_that_prints_the_date_prints_the_same_one_on_any_day(tiny):
    template = "{{ strftime_now('%d %b %Y') }} {{ date_string }} {{ messages[0].content }}"
    with LlamaModel(tiny.target) as model:
        prompter = Prompter(model, 512, template)
        (question,) = questions.from_cases(prompter, [PromptCase("", "Hi", "")], 100, 0, ())
        assert prompter.detokenize(question.tokens) == "15 Jan 2026 15 Jan 2026 Hi"


CONVERSATION = [
    ("system", "Be brief."),
    ("user", "Hi"),
    ("assistant", "Hello"),
    ("user", "Why?"),
    ("assistant", "So."),
]
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text}
    for role, text in CONVERSATION
]
OPENAI = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in CONVERSATION]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", json.dumps({"conversations": SHAREGPT})),
        ("p.jsonl", json.dumps({"messages": OPENAI})),
        ("p.json", json.dumps([{"id": 1, "conversations": SHAREGPT}], indent=2)),
        ("p", json.dumps([{"messages": OPENAI}])),
    ],
)
def test_conversations_are_cut_at_the_last_user_turn_that_fits(tiny, plain, tmp_path, name, text):
    (tmp_path / name).write_bytes(f"{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    cases, turns = (
        read_prompts(tmp_path / name),
        [{"role": role, "content": text} for role, text in CONVERSATION],
    )
    whole, start = plain.tokenize(turns[:4]), plain.tokenize(turns[:2])
    for longest, expected in ((500, whole), (len(whole) - 1, start)):
        assert [each.tokens for each in questions.from_cases(plain.prompter, cases, longest, 0, ())] == [
            expected
        ]


def test_prompts_that_cannot_be_used_are_skipped_unless_they_are_all(plain, caplog):
    bad = [
        PromptCase("", "x" * 900, "Line 1"),
        PromptCase("", [{"role": "assistant", "content": "Hi"}], "Line 2"),
        PromptCase("", [7], "Line 3"),
    ]
    assert len(list(questions.from_cases(plain.prompter, bad + random_cases(2) * 2, 100, 0, ()))) == 2
    assert "Skipped 3 of 7 prompts" in caplog.text
    with pytest.raises(Eagle3Error, match=r"None of the prompts.*Line 1.*Raise -c"):
        list(questions.from_cases(plain.prompter, bad[:1], 100, 0, ()))
