"""The entry point writes UTF-8 whatever the locale, and starts without llama.cpp or torch."""

import pytest

from tests.support.commands import run_cli, run_without


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_standard_output_is_utf_8_on_a_pipe_of_another_encoding(tiny, tmp_path, encoding):
    name = "café-模型.gguf"
    arguments = ["convert", tiny.good_folder, "--target", tiny.target, "-o", tmp_path / name]
    done = run_cli(*arguments, env={"PYTHONIOENCODING": encoding})
    assert done.returncode == 0, done.stderr
    assert name in done.stdout


def test_help_needs_none_of_the_large_libraries():
    done = run_without(["llama_cpp", "torch", "fastapi", "prompt_toolkit"], "serve", "--help")
    assert done.returncode == 0, done.stderr
    assert "--no-tree" in done.stdout
