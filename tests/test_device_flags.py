"""llama.cpp's flags for devices and caches, as far as a CPU shows them. test_devices.py has the rest."""

import json

import numpy as np
import pytest

from architectures import make_target
from eagle3_convert import Eagle3Error
from eagle3_gguf import Engine
from eagle3_gguf.cli.device_flags import complete_switches
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.config.limits import CACHE_TYPES, is_quantised
from eagle3_gguf.llama.devices import HOST, Placement
from eagle3_gguf.llama.footprint import CACHE
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from support import PROMPT, assert_refused, decode_all, greedy, run_cli


def test_text_and_lists_mean_the_same():
    typed = DeviceFlags.parse(
        device="A, B", tensor_split="3/1", override_tensor="exps=CPU,attn=A", flash_attn="ON",
        cache_type_k=" Q8_0", rpc="one:1,two:2,", fit="off",
    )  # fmt: skip
    listed = DeviceFlags.parse(
        device=["A", "B"], tensor_split=[3, 1], override_tensor=["exps=CPU", "attn=A"], flash_attn=True,
        cache_type_k="q8_0", rpc=["one:1", "two:2"], fit=False,
    )  # fmt: skip
    assert typed == listed
    assert (typed.workers, typed.fit) == ((("one", 1), ("two", 2)), False)
    assert " ".join(typed.for_llama_server()) == (
        "--device A,B --tensor-split 3.0,1.0 -ot exps=CPU,attn=A -fa on -ctk q8_0"
    )
    assert DeviceFlags.parse().for_llama_server() == []


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ({"n_gpu_layers_draft": -2}, "-ngld"),
        ({"n_cpu_moe": -1}, "--n-cpu-moe"),
        ({"device": "A,a"}, "each device once"),
        ({"device": "CUDA7"}, "--device names CUDA7"),
        ({"device_draft": "CUDA7"}, "--device-draft names CUDA7"),
        ({"tensor_split": "1,x"}, "such as 3,1"),
        ({"tensor_split": "1,-1"}, "such as 3,1"),
        ({"tensor_split": "nan"}, "such as 3,1"),
        ({"override_tensor": "exps"}, "PATTERN=BUFFER"),
        ({"override_tensor": "(=CPU"}, "no regular expression"),
        ({"override_tensor": "(?P<a>b)=CPU"}, "ECMAScript"),
        ({"override_tensor": "exps=CUDA7"}, "Choose from: CPU"),
        ({"override_tensor": ["a=CPU"] * 1025}, "1024 patterns"),
        ({"flash_attn": "maybe"}, "on, off or auto"),
        ({"cache_type_k": "q4_k"}, "one of f32"),
        ({"cache_type_v": "q8_0", "flash_attn": False}, "-ctv q8_0 needs flash attention"),
        ({"rpc": "worker"}, "HOST:PORT"),
        ({"rpc": "worker:65536"}, "HOST:PORT"),
        ({"rpc": "[::1]:50052"}, "IPv4"),
    ],
)
def test_refusals(tiny, arguments, phrase):
    with pytest.raises(Eagle3Error, match=phrase):
        Engine(tiny.target, tiny.good, **arguments)


@pytest.mark.parametrize("flags", [{"cache_type_k": "q8_0", "flash_attn": False}, {"cache_type_v": "q4_0"}])
def test_heads_that_a_quantised_cache_cannot_hold(tiny, tmp_path, flags):
    with pytest.raises(Eagle3Error, match=r"-ct[kv]"):
        Engine(make_target("qwen2", tiny, tmp_path), **flags)


def logits_with(path, flash_attention, *cache_types):
    with LlamaModel(
        path, placement=Placement(flash_attention=flash_attention, cache_types=cache_types)
    ) as model:
        return decode_all(TargetContext(model, cells=64, outputs=len(PROMPT)), PROMPT)


@pytest.mark.parametrize("flash_attention", [None, False])
@pytest.mark.parametrize("name", [name for name in CACHE_TYPES if name not in ("f16", "f32")])
def test_each_cache_type_rounds_the_logits_a_little(tiny, name, flash_attention):
    values = "f16" if flash_attention is False and is_quantised(name) else name
    expected = logits_with(tiny.target, flash_attention, "f16", "f16")
    found = logits_with(tiny.target, flash_attention, name, values)
    assert 0 < np.abs(found - expected).max() < 0.5 * expected.std()


def test_trees_run_in_a_quantised_cache_of_about_half_the_size(tiny, planned):
    types = {"cache_type_k": "q8_0", "cache_type_v": "q8_0", "threads": 1}
    with (
        Engine(tiny.target, tiny.good, **types) as ours,
        Engine(tiny.target, no_draft=True, **types) as plain,
    ):
        result = greedy(ours)
        assert result.tokens == greedy(plain).tokens
        assert result.stats.acceptance_length > 1.3
        assert 0.5 < ours.fit.footprint[HOST, CACHE] / planned.fit.footprint[HOST, CACHE] < 0.62


def test_a_bare_switch_means_on():
    assert complete_switches(["-fa", "-m", "a", "--fit", "off", "-fa", "-1", "-fa"]) == [
        *["-fa", "on", "-m", "a", "--fit", "off", "-fa", "-1", "-fa", "on"]
    ]


def test_on_the_command_line(tiny, plain):
    generate = ["generate", "Hi", "-m", tiny.target, "-md", tiny.good, "--temp", 0, "-n", 12, "--json"]
    done = run_cli(*generate, "-dev", "none", "-ncmoe", 2, "-ot", "ffn=CPU", "-ot", "attn=cpu", "-fa")
    assert json.loads(done.stdout)["tokens"] == greedy(plain, "Hi", max_tokens=12).tokens
    assert_refused(run_cli(*generate, "-ctv", "q4_0", "-fa", "off"), "-ctv q4_0", "-fa off")
