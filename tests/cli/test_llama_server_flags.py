"""Flags that only llama-server has are dropped or refused, and values are left alone."""

import logging

import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.cli.llama_server_flags import drop_llama_server_flags
from tests.support.commands import run_cli


def test_sifting_leaves_values_alone(caplog):
    ours = {"--stop": True, "-c": True, "--no-draft": False}
    with caplog.at_level(logging.WARNING):
        arguments = ["--stop", "--lora", "-v", "-c4096", "-ctkd", "q8_0", "--no-draft", "-c", "-1", "--jinja"]
        assert drop_llama_server_flags(arguments, ours) == [
            "--stop",
            "--lora",
            "-c4096",
            "--no-draft",
            "-c",
            "-1",
        ]
    assert "-v, -ctkd" in caplog.text
    with pytest.raises(Eagle3Error, match="--lora"):
        drop_llama_server_flags(["--no-draft", "--lora"], ours)


def test_habits_from_other_programs_are_taken_or_explained():
    done = run_cli("serve", "absent.gguf", "--port", 0, env={"LLAMA_ARG_CTX_SIZE": "512"})
    assert "not read: LLAMA_ARG_CTX_SIZE" in done.stderr
    assert "Cannot find the model 'absent.gguf'" in done.stderr
    assert "--add-model" in run_cli("serve", "-m", "a.gguf", "-m", "b.gguf", "--port", 0).stderr
    assert "Use `chat MODEL`" in run_cli("run", "llama3.2").stderr
