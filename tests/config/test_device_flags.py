"""llama.cpp's flags for devices and KV caches are parsed, and bad ones are refused."""

import pytest

from eagle3_convert import Eagle3Error
from eagle3_gguf import Engine
from eagle3_gguf.config.device_flags import DeviceFlags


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
