"""A chat template's file is Jinja, or JSON that holds a template."""

import json

import pytest

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.text.template_file import read_template

SOURCE = "Q: {{ messages[0].content }}\nA:"
NAMED = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": SOURCE}]


@pytest.mark.parametrize("name", ["tokenizer_config.json", "sha256-0a1b"])
@pytest.mark.parametrize("stored", [SOURCE, NAMED], ids=["one", "several"])
def test_a_tokenizer_config_gives_its_template(tmp_path, name, stored):
    (tmp_path / name).write_text(json.dumps({"eos_token": "</s>", "chat_template": stored}, indent=2))
    assert read_template(tmp_path / name) == SOURCE


def test_the_prompt_comes_from_that_template(tiny, tmp_path):
    (path := tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": SOURCE}))
    with Engine(tiny.target, no_draft=True, threads=1, chat_template_file=path) as engine:
        assert engine.tokenize("Hi") == engine.tokenize("Q: Hi\nA:", raw=True)


@pytest.mark.parametrize(
    ("name", "source"), [("t.jinja", '{"q": "{{ messages[0].content }}"}'), ("t.json", SOURCE)]
)
def test_jinja_is_left_as_it_is(tmp_path, name, source):
    (tmp_path / name).write_text(source)
    assert read_template(tmp_path / name) == source


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("{}", "no template under chat_template. Pass .*chat_template.jinja"),
        ('{"chat_template": null}', "no template under"),
        ('{"chat_template": [7]}', "no template under"),
        ('["chat_template"]', "no template under"),
        ('{"chat_template": " "}', "is empty"),
        (json.dumps({"chat_template": NAMED[:1]}), "no default chat template, only tool_use"),
        (json.dumps({"chat_template": SOURCE})[:-4], "not valid JSON"),
    ],
)
def test_json_with_no_usable_template_is_refused(tmp_path, text, pattern):
    (tmp_path / "chat_template.jinja").write_text(SOURCE)
    (path := tmp_path / "tokenizer_config.json").write_text(text)
    with pytest.raises(Eagle3Error, match=pattern):
        read_template(path)
