"""`generate` prints what the engine gives, and stops quietly when it is told to."""

import json
import os
import re
import shutil
import signal
import subprocess
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from eagle3_gguf import Eagle3Error
from eagle3_gguf.cli.main import app
from eagle3_gguf.cli.prompt_input import read_prompt
from eagle3_gguf.cli.summary import summary
from tests.support import tiny_models
from tests.support.commands import COMMAND, assert_refused, run_cli
from tests.support.scripted_answers import THINKING_TEMPLATE, script_answers
from tests.support.systems import WINDOWS, needs_posix, sends_signals


def test_text_goes_to_stdout_and_the_drafter_and_a_summary_to_stderr(generate, plain):
    done = generate("Hello", "--temp", 0, "--stock-kernels", "--chain", 3)
    assert done.stdout == plain.generate("Hello", temperature=0, max_tokens=30).text + "\n"
    drafter, summary = done.stderr.splitlines()
    assert drafter.startswith("Drafting with ")
    assert "30 tokens" in summary
    assert "by depth" in summary


def test_show_drafts_colours_accepted_drafts_and_changes_nothing_else(generate, drafting):
    done = generate("Hello", "--temp", 0, "--chain", 4, "--show-drafts")
    pieces = list(drafting.stream("Hello", temperature=0, max_tokens=30))
    green = re.compile("\x1b\\[32m(.*?)\x1b\\[0m", re.DOTALL)
    assert (
        green.findall(done.stdout)
        == [p.text[: p.drafted_characters] for p in pieces if p.drafted_characters]
        != []
    )
    assert green.sub(r"\1", done.stdout) == pieces[-1].result.text + "\n"


def test_json_and_the_sampling_flags(generate, plain):
    options = {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.2, "repeat_penalty": 1.2, "seed": 7}
    flags = [part for key, value in options.items() for part in ("--" + key.replace("_", "-"), value)]
    reply = json.loads(generate("Hello", *flags, "--system", "Be brief.", "--chain", 2, "--json").stdout)
    expected = plain.generate("Hello", max_tokens=30, system="Be brief.", **options)
    assert (reply["text"], reply["tokens"], reply["finish_reason"]) == (
        expected.text,
        expected.tokens,
        "length",
    )
    assert reply["prompt_tokens"] == expected.prompt_tokens
    stats = reply["stats"]
    assert len(stats["acceptance_by_depth"]) == 2
    assert stats["acceptance_length"] == 1 + stats["draft_n_accepted"] / stats["rounds"]
    assert min(stats["tokens_per_second"], stats["prompt_tokens_per_second"], stats["draft_n"]) > 0
    assert json.loads(generate("Hello", "--no-draft", "--json").stdout)["stats"]["draft_n"] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_from_a_file_or_stdin(generate, plain, tmp_path, encoding):
    expected = plain.generate("Héllo\n\nthere", raw=True, temperature=0, max_tokens=30)
    (tmp_path / "my prompt.txt").write_bytes(data := "Héllo\r\n\r\nthere\r\n".encode(encoding))
    for arguments, stdin in ((["-f", tmp_path / "my prompt.txt"], b""), ([], data)):
        reply = json.loads(generate(*arguments, "--raw", "--temp", 0, "--json", stdin=stdin).stdout)
        assert (reply["prompt_tokens"], reply["tokens"]) == (expected.prompt_tokens, expected.tokens)


def test_a_template_file_and_a_stop_string(generate, plain, tmp_path):
    (tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbfQ: {{ messages[0].content }}\r\nA:\r\n")
    text = plain.generate("Q: Hi\nA:", raw=True, temperature=0, max_tokens=30).text
    stop = next(character for character in text[5:] if character.isalpha())
    done = generate("Hi", "--chat-template-file", tmp_path / "chat.jinja", "--temp", 0, "--stop", stop)
    assert done.stdout == text[: text.index(stop)] + "\n"


def test_a_gguf_is_known_by_its_magic(tiny, generate, tmp_path):
    model, draft = (
        shutil.copy(tiny.target, tmp_path / "sha256-0a1b"),
        shutil.copy(tiny.good, tmp_path / ("sha256-2c3d" if WINDOWS else "sha256:2c3d")),
    )
    assert json.loads(generate("Hi", "--json", model=model, draft=draft).stdout)["stats"]["draft_n"] > 0


def test_a_changed_folder_is_converted_again(generate, tmp_path):
    replies = []
    for seed in (0, 5):
        folder = tiny_models.target(seed=seed).save(tmp_path / "target")
        replies.append(json.loads(generate("Hi", "--temp", 0, "--json", model=folder).stdout)["tokens"])
    assert replies[0] != replies[1]
    (folder / "training.log").write_text("not part of the checkpoint")
    assert "Converting" not in generate("Hi", model=folder).stderr


@pytest.fixture
def endless(tiny):
    arguments = ["generate", "Hi", "-m", tiny.target, "-md", tiny.good, "-c", 100_000, "-t", 1, "--temp", 0]
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.read(20)
        yield process
        process.kill()


@sends_signals
def test_ctrl_c_stops_generation_quietly(endless):
    endless.send_signal(signal.SIGINT)
    assert b"Traceback" not in endless.communicate(timeout=60)[1]
    assert endless.returncode == 130


@needs_posix("EPIPE, so a closed pipe looks like any failed write")
def test_a_closed_pipe_stops_generation_quietly(endless):
    endless.stdout.close()
    assert b"Error" not in endless.stderr.read()
    assert endless.wait(60) == 1


@pytest.mark.slow
def test_piped_text_goes_in_front_of_the_prompt(tiny, plain, tmp_path):
    expected = plain.generate("A text.\n\nWhy?", temperature=0, max_tokens=4)
    flags = ["-hf", tiny.target, "--no-draft", "-t", 1, "--max-tokens", 4, "--temp", 0, "--json"]
    (tmp_path / "question").write_text("Why?\n")
    for prompt in (["Why?"], ["-p", "Why?"], ["-f", tmp_path / "question"]):
        reply = json.loads(run_cli("generate", *flags, *prompt, stdin=b"A text.\n").stdout)
        assert (reply["prompt_tokens"], reply["tokens"]) == (expected.prompt_tokens, expected.tokens)


def test_a_file_that_is_also_standard_input_is_read_once(tmp_path, monkeypatch):
    (path := tmp_path / "prompt").write_text("Why?\n")
    with path.open() as stream:
        monkeypatch.setattr("sys.stdin", stream)
        assert read_prompt(None, None, path) == "Why?"
        assert read_prompt("", None, None) == "Why?"


@needs_posix("timed wait on a pipe")
def test_a_pipe_that_stays_open_and_empty_is_left_out_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("eagle3_gguf.cli.prompt_input._QUIET_SECONDS", 0.01)
    monkeypatch.setattr("eagle3_gguf.cli.prompt_input._MAX_WAIT_SECONDS", 0.02)
    reading, writing = os.pipe()
    with open(reading) as stream, open(writing, "w"):
        monkeypatch.setattr("sys.stdin", stream)
        assert read_prompt("Why?", None, None) == "Why?"
    assert "the prompt stands alone" in caplog.text


@needs_posix("shell that closes a stream")
@pytest.mark.parametrize("redirection", ["2>&-", "<&- 2>&-"])
def test_the_answer_comes_though_other_streams_are_closed(generate, plain, redirection):
    done = generate(
        "Hi", "--temp", 0, "--chain", 2, command=["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND]
    )
    assert (done.returncode, done.stdout) == (
        0,
        plain.generate("Hi", temperature=0, max_tokens=30).text + "\n",
    )


def test_reasoning_goes_to_stderr_and_can_be_switched_off(tiny, tmp_path, monkeypatch, caplog):
    def run(*flags):
        words = ["generate", "Sum?", "-m", str(tiny.target), "--no-draft", "-t", "1", *flags]
        return CliRunner().invoke(app, words, catch_exceptions=False)

    (tmp_path / "t.jinja").write_text(THINKING_TEMPLATE)
    template, written = ["--chat-template-file", str(tmp_path / "t.jinja")], "<think>Hm.</think>\nFour."
    prompts = script_answers(monkeypatch, *[written] * 6)
    done = run(*template)
    assert (done.stdout, done.stderr.partition("\n\n")[0]) == ("Four.\n", "Reasoning:\nHm.")
    reply = json.loads(run(*template, "--json").stdout)
    assert (reply["reasoning"], reply["text"]) == ("Hm.", "Four.")
    assert run(*template, "--reasoning-format", "none").stdout == run("--raw").stdout == written + "\n"
    run(*template, "--reasoning", "off")
    assert [prompt.endswith("</think>") for prompt in prompts] == [False] * 4 + [True]
    assert "cannot be switched" not in caplog.text
    run("--reasoning", "off")
    assert "cannot be switched" in caplog.text
    with pytest.raises(Eagle3Error, match="--raw"):
        run("--raw", "--reasoning", "off")


def test_a_model_in_the_wrong_place_is_explained(tiny):
    assert_refused(run_cli("generate", tiny.target, "-n", 1), "would be the prompt", "-m")
    assert "and a model after -m" in run_cli("generate", tiny.target, "Hello").stderr
    assert run_cli("inspect", "-m", tiny.target).stdout == run_cli("inspect", tiny.target).stdout != ""


def test_the_summary_says_when_the_limit_came_during_the_reasoning(plain):
    cut_short = plain.generate("Hi", max_tokens=2, temperature=0)
    assert "reasoning" not in summary(cut_short, plain.ctx_size)
    assert "--reasoning off" in summary(replace(cut_short, text="", reasoning="Hm"), plain.ctx_size)
