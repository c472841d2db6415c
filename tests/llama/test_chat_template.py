"""Chat templates are rendered in a sandbox, and their failures are explained."""

import pytest

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.llama import template_sandbox
from eagle3_gguf.llama.chat_template import ChatTemplate
from tests.support.gguf_files import edit_gguf

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
USER = {"role": "user", "content": "Hi"}


def render(source, *messages):
    return ChatTemplate(source, bos="<s>", eos="</s>").render(messages or [USER])


def test_a_users_text_stays_text():
    text = "{{ 7 * 7 }} {% raw %} <b>&'\""
    assert render(TURNS, {"role": "user", "content": text}) == f"[user]{text}[assistant]"
    assert render("{{ messages[0].content | tojson }}", {"role": "user", "content": "<é>"}) == '"<é>"'


def test_a_system_message_joins_the_next_where_the_template_refuses_it():
    source = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURNS
    assert (
        render(source, {"role": "system", "content": "Be brief."}, USER) == "[user]Be brief.\nHi[assistant]"
    )


def test_a_last_message_from_the_assistant_is_continued():
    assert render(TURNS, USER, {"role": "assistant", "content": "Well,"}) == "[user]Hi[assistant]Well,"


def test_templates_that_take_only_parts_or_mark_generation():
    assert render("{% for part in messages[0].content %}{{ part.text }}{% endfor %}") == "Hi"
    assert render("{% generation %}{{ messages[0].content }}{{ eos_token }}{% endgeneration %}") == "Hi</s>"


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("{% for %}", "not valid Jinja at line 1"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("llama3", "does not print the messages"),
        ("{{ 1 // 0 }}", "--chat-template-file"),
    ],
)
def test_a_failing_template_is_explained(source, phrase):
    with pytest.raises(Eagle3Error, match=phrase):
        render(source)


def test_a_model_without_a_template_gets_chatml(plain):
    chatml = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert plain.tokenize("Hi") == plain.tokenize([USER]) == plain.tokenize(chatml, raw=True)


def test_bos_is_added_once(tiny, tmp_path):
    fields = {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": "{{ bos_token }}" + TURNS}
    with Engine(edit_gguf(tiny.target, tmp_path / "bos.gguf", fields)) as engine:
        assert engine.tokenize("Hi") == engine.tokenize("[user]Hi[assistant]", raw=True)
        assert engine.tokenize("Hi").count(1) == 1


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "seconds"),
        (
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
            "seconds",
        ),
        (
            "{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "text",
        ),
        ("{% for a in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "text"),
        ("{{ 'x' * 10 ** 12 }}", "text"),
        ("{{ 9 ** (9 ** 12) }}", "number"),
    ],
)
def test_a_template_that_would_not_end_is_stopped(monkeypatch, source, phrase):
    monkeypatch.setattr(template_sandbox, "MAX_SECONDS", 0.1)
    monkeypatch.setattr(template_sandbox, "MAX_CHARACTERS", 10_000)
    with pytest.raises(Eagle3Error, match=f"{phrase}.*Send fewer messages"):
        render(source)


def test_jinjas_generator_of_endless_text_is_not_offered():
    with pytest.raises(Eagle3Error, match="'lipsum' is undefined"):
        render("{{ lipsum(1) }}")


def test_the_advice_for_a_failing_template_applies_to_every_command():
    with pytest.raises(Eagle3Error, match=r"by zero\. Pass another with --chat-template-file\.$"):
        render("{{ 1 // 0 }}")
