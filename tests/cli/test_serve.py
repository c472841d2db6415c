"""`serve` explains the flags and the ports that it cannot use."""

import socket

import pytest

from eagle3_gguf.cli.serve_options import AccessOptions
from tests.support.commands import assert_refused, run_cli


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--lora a.gguf", "--lora: LoRA"),
        ("--mmproj=a.gguf", "--mmproj: images"),
        ("--offline -mx 0", "instead. -mx: serve has no such flag"),
        ("--api-key=", "API key is empty"),
        ("--cors-origins localhost", "not an origin"),
        ("-hf a/b -m c", "given twice"),
        ("--spec-type draft-mtp", "not supported"),
        ("--port 0 -np 0", "-np"),
        ("--chat-template-kwargs [1]", "JSON object"),
    ],
)
def test_bad_flags_are_refused_by_name(flags, phrase):
    assert_refused(run_cli("serve", *flags.split()), phrase)


def test_a_taken_port_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(run_cli("serve", "--port", taken.getsockname()[1]), "in use", "--port")


def test_commas_and_lines_separate_the_keys_of_a_file(tmp_path):
    (tmp_path / "keys").write_text("# mine, and yours\nsk-a,sk-b\n sk-c , sk-d,\n")
    assert AccessOptions(api_key_file=tmp_path / "keys").api_keys() == ["sk-a", "sk-b", "sk-c", "sk-d"]
