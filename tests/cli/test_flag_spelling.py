"""Every command takes -hf, and no mistyped flag passes for another."""

import pytest
import typer
from typer.testing import CliRunner

from eagle3_gguf import Eagle3Error
from eagle3_gguf.cli.main import app

COMMANDS = typer.main.get_command(app).commands


def parsed(name, *arguments):
    return COMMANDS[name].make_context(name, list(arguments)).params


@pytest.mark.parametrize(
    "name", ["generate", "chat", "bench", "check", "train", "doctor", "convert", "inspect"]
)
@pytest.mark.parametrize("words", [["-hf", "org/name:Q8_0"], ["--hf-repo=org/name:Q8_0"]])
def test_hf_names_the_model(name, words):
    assert parsed(name, *words)["source" if name in ("convert", "inspect") else "model"] == "org/name:Q8_0"


def test_hf_names_the_model_to_pull_or_remove():
    assert parsed("pull", "-hf", "a/b")["model"] == "a/b"
    assert list(parsed("rm", "-hf", "a/b")["names"]) == ["a/b"]


def test_llama_cpps_other_spellings():
    values = parsed(
        "generate", "-hf", "a/b", "-hfd", "c/d", "-p", "-hf", "--max-tokens", "7", "-c512", "-t-1"
    )
    names = ("model", "draft", "prompt_flag", "max_tokens", "ctx_size", "threads")
    assert [values[name] for name in names] == ["a/b", "c/d", "-hf", 7, 512, -1]
    assert parsed("generate", "-m./a.gguf", "--", "-hello")["prompt"] == "-hello"


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("flag", ["-hh", "-hff", "-hforg/name", "-host", "-mlock", "-outtype=f16", "--modle"])
def test_a_mistyped_flag_is_refused_by_name(name, flag):
    done = CliRunner().invoke(app, [name, flag, "x"])
    assert done.exit_code in (1, 2)
    message = str(done.exception) if isinstance(done.exception, Eagle3Error) else done.stderr
    assert flag.partition("=")[0] in message


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("generate -temp 0", "Did you mean --temp?"),
        ("generate -hf", "-hf needs a model"),
        ("generate -hf a/b -m c", "given twice. Use -m or -hf"),
        ("chat -md c -hfd a/b", "given twice. Use -md or -hfd"),
        ("-hf a/b generate", "No such"),
    ],
)
def test_a_refusal_says_what_to_do(words, phrase):
    done = CliRunner().invoke(app, words.split())
    assert done.exit_code == 2
    assert phrase in done.stderr
