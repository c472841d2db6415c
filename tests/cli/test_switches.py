"""The command line takes llama.cpp's flags for devices, and its switches with or without a value."""

import json

from eagle3_gguf.cli.switches import complete_switches
from tests.support.commands import assert_refused, run_cli
from tests.support.generation import greedy


def test_a_bare_switch_means_on():
    assert complete_switches(["-fa", "-m", "a", "--fit", "off", "-fa", "-1", "-fa"]) == [
        *["-fa", "on", "-m", "a", "--fit", "off", "-fa", "-1", "-fa", "on"]
    ]


def test_on_the_command_line(tiny, plain):
    generate = ["generate", "Hi", "-m", tiny.target, "-md", tiny.good, "--temp", 0, "-n", 12, "--json"]
    done = run_cli(*generate, "-dev", "none", "-ncmoe", 2, "-ot", "ffn=CPU", "-ot", "attn=cpu", "-fa")
    assert json.loads(done.stdout)["tokens"] == greedy(plain, "Hi", max_tokens=12).tokens
    assert_refused(run_cli(*generate, "-ctv", "q4_0", "-fa", "off"), "-ctv q4_0", "-fa off")
