"""`chat` carries out its commands, sends none of them to the model, and shows reasoning apart."""

import json

import pytest
from typer.testing import CliRunner

from eagle3_gguf import Eagle3Error
from eagle3_gguf.cli.main import app
from eagle3_gguf.cli.terminal_chat.commands import interpret
from eagle3_gguf.cli.terminal_chat.conversation import Conversation
from tests.support.scripted_answers import THINKING_TEMPLATE, script_answers


@pytest.fixture
def chat(tiny, tmp_path, monkeypatch):
    """Gives a function that runs `chat` in this process, on some lines of input."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.jinja").write_text(THINKING_TEMPLATE)

    def run(lines, *flags):
        words = ["chat", str(tiny.target), "-t", "1", "--no-draft", "--chat-template-file", "t.jinja", *flags]
        return CliRunner().invoke(app, words, input="\n".join(lines), catch_exceptions=False)

    return run


def test_reasoning_is_shown_apart_and_can_be_switched(chat, monkeypatch):
    prompts = script_answers(monkeypatch, "One.", "<think>Hm.</think>Two.", "Three.")
    done = chat(["A", "/set reasoning on", "B", "/set nothink", "C", "/bye", "D"], "--reasoning", "off")
    assert done.stdout == "One.\nTwo.\nThree.\n"
    assert "Reasoning:\nHm.\n\n" in done.stderr
    assert [prompt.endswith("<think></think>") for prompt in prompts] == [True, False, True]
    assert "assistant: Two.\n" in prompts[-1]


def test_regen_replaces_the_last_reply(chat, monkeypatch):
    prompts = script_answers(monkeypatch, "One.", "Two.", "Three.", "Four.")
    chat(["A", "B", "/regen", "C"])
    assert prompts[1] == prompts[2]
    assert prompts[3] == "user: A\nassistant: One.\nuser: B\nassistant: Three.\nuser: C\nassistant: "


def test_a_saved_conversation_goes_on_in_another_run(chat, monkeypatch, tmp_path):
    prompts = script_answers(monkeypatch, "<think>Hm.</think>Oné.", "Two.", "Two.")
    chat(["/save my chat.json", "/set system Be brief.", "A", "/save my chat.json", "B"])
    assert json.loads((tmp_path / "my chat.json").read_bytes())["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "A"},
        {"role": "assistant", "content": "Oné.", "reasoning_content": "Hm."},
    ]
    chat(["/load 'my chat.json'", "B"], "--system", "Another.")
    assert prompts[2] == prompts[1]


def test_a_loaded_conversation_is_trimmed_to_the_context(chat, monkeypatch, tmp_path):
    turns = [{"role": role, "content": "words " * 50} for role in ["user", "user", "assistant"] * 100]
    (tmp_path / "long.json").write_text(json.dumps([*turns, {"role": "user", "content": "Last"}]))
    prompts = script_answers(monkeypatch, "Yes.")
    assert chat(["/load long.json", "/regen"], "-c", "256").stdout == "Yes.\n"
    assert prompts == ["user: Last\nassistant: "]


def test_settings_change_later_replies(chat, monkeypatch):
    script_answers(monkeypatch, *["abc, def"] * 3)
    done = chat(
        ["/set parameter num_predict 2", "A", "/set max-tokens none", "/set stop ,", "B", "/set", "/help"]
    )
    assert done.stdout == "ab\nabc\n"
    assert ["stop", '[","]'] in [line.split() for line in done.stderr.splitlines()]
    assert all(name in done.stderr for name in ("/regen", "/save", "/load", "/bye"))


def test_paths_comments_and_indented_lines_are_messages(chat, monkeypatch):
    lines, prompts = (
        ["/etc/hosts is what?", "// a comment", " /no_think"],
        script_answers(monkeypatch, *"abc"),
    )
    chat(lines)
    assert [prompt.split("user: ")[-1] for prompt in prompts] == [f"{line}\nassistant: " for line in lines]


@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ("/rgen", "/rgen is not a command.*Did you mean /regen"),
        ("/show info", "/show is not a command"),
        ("/clear the table", "takes nothing"),
        ("/regen", "no reply"),
        ("/save", "needs a file"),
        ("/save notes.txt", "not a saved conversation"),
        ("/save request.json", "not a saved conversation"),
        ("/save a\0b", "NUL"),
        ("/save absent/chat.json", "folder does not exist"),
        ("/save .", "is a folder"),
        ("/load absent.json", "Cannot read"),
        ("/load notes.txt", "not valid JSON"),
        ("/load other.json", "no list of messages"),
        ("/load tools.json", "Message 2"),
        ("/set colour red", "not a setting"),
        ("/set temp", "needs a value"),
        ("/set temp hot", "temperature"),
        ("/set temp none", "temperature"),
        ("/set top_k 1.5", "whole number"),
        ("/set top_k --5", "whole number"),
        ("/set stop [1]", "stop string"),
        ("/set reasoning high", "on, off or auto"),
    ],
)
def test_a_wrong_command_is_refused_and_changes_nothing(plain, tmp_path, monkeypatch, line, pattern):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("Mine")
    (tmp_path / "request.json").write_text('{"model": "mine", "messages": []}')
    (tmp_path / "other.json").write_text("{}")
    (tmp_path / "tools.json").write_text(
        json.dumps([{"role": role, "content": ""} for role in ("system", "tool")])
    )
    conversation = Conversation(plain, "Be brief.", temperature=0)
    with pytest.raises(Eagle3Error, match=pattern):
        interpret(line, conversation)
    assert (conversation.turns, conversation.system, conversation.options) == (
        [],
        "Be brief.",
        {"temperature": 0},
    )
    assert (tmp_path / "notes.txt").read_text() == "Mine"


def test_a_wrong_command_or_two_models_end_a_piped_chat(chat):
    with pytest.raises(Eagle3Error, match="not a command"):
        chat(["/nope", "A"])
    with pytest.raises(Eagle3Error, match="given twice"):
        chat([], "-hf", "org/name")
