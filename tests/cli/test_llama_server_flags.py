"""Flags that only llama-server has are dropped or refused, and values are left alone."""

import logging

import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.cli.llama_server_flags import drop_llama_server_flags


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
