"""`doctor` describes this machine, and advises on GPUs that llama.cpp does not use."""

import json

import pytest

from eagle3_convert import convert_target
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.doctor import findings
from eagle3_gguf.doctor.gpus import SystemGpu
from eagle3_gguf.doctor.report import format_findings
from eagle3_gguf.process.pin import PINNED_VERSION
from tests.support import tiny_models
from tests.support.commands import assert_refused, run_cli
from tests.support.gguf_files import read_gguf
from tests.support.systems import needs_kernels


def test_it_shows_the_engine_the_kernels_the_caches_and_what_a_model_takes(tiny, planned, tmp_path):
    (tmp_path / "old.gguf").write_bytes(bytes(1234))
    flags = ["-m", tiny.target, "-md", tiny.good, "--json"]
    found = json.loads(run_cli("doctor", *flags, env={"EAGLE3_GGUF_CACHE": tmp_path}).stdout)
    assert (found["engine"]["version"], "CPU" in found["engine"]["backends"]) == (PINNED_VERSION, True)
    assert planned.kernels in (*found["kernels"]["available"], found["kernels"]["in_use"])
    assert found["caches"]["ours"] == {"path": str(tmp_path), "bytes": 1234, "writable": True}
    host = found["memory"]["devices"]["CPU"]
    assert sum(host.values()) - host["room"] == pytest.approx(sum(planned.fit.footprint.values()), rel=0.01)
    text = format_findings(found)
    assert all(each in text for each in (PINNED_VERSION, str(tmp_path), "Memory, with -c 2048"))


@needs_kernels
def test_it_shows_what_fraction_of_the_weights_our_kernels_take(tiny, tmp_path, monkeypatch):
    def weights_row(model):
        lines = format_findings(findings.examine(DeviceFlags(), model)).splitlines()
        return next(line for line in lines if line.startswith("Weights")).removeprefix("Weights").strip()

    assert weights_row(tiny.target) == "100.0% on our tuned kernels"
    # 16 does not divide 100, so the matrices that take the MLP's output are left to llama.cpp.
    folder = tiny_models.target(intermediate_size=100).save(tmp_path / "odd")
    convert_target(folder, odd := tmp_path / "odd.gguf", "f32")
    sizes = {name: each.data.size for name, each in read_gguf(odd)[1].items() if each.data.ndim == 2}
    left = sum(sizes[name] for name in sizes if "ffn_down" in name)
    fraction = left / (sum(sizes.values()) - sizes["token_embd.weight"])
    assert (
        weights_row(odd) == f"{1 - fraction:.1%} on our tuned kernels, {fraction:.1%} on llama.cpp's kernels"
    )
    monkeypatch.setenv("EAGLE3_GGUF_KERNELS", "none of them")
    assert weights_row(tiny.target) == "100.0% on llama.cpp's kernels"


def test_a_missing_model():
    assert_refused(run_cli("doctor", "-m", "./absent.gguf"), "absent.gguf")


def test_it_lists_workers(workers):
    devices = findings.examine(DeviceFlags.parse(rpc=workers))["devices"]
    assert [device["description"] for device in devices[1:3]] == workers


@pytest.mark.parametrize(
    ("makers", "backends", "advice"),
    [
        (["NVIDIA", "Intel"], ["CPU"], '"-DGGML_CUDA=ON"'),
        (["NVIDIA"], ["RPC", "CPU"], '"-DGGML_CUDA=ON -DGGML_RPC=ON"'),
        (["AMD"], ["CPU"], '"-DGGML_VULKAN=ON"'),
        (["Apple"], ["CPU"], '"-DGGML_METAL=ON"'),
        (["NVIDIA"], ["CUDA", "CPU"], "Check its driver"),
        ([], ["CPU"], None),
    ],
)
def test_advice_for_a_card_that_the_engine_does_not_use(monkeypatch, makers, backends, advice):
    monkeypatch.setattr(findings, "find_gpus", lambda: [SystemGpu(maker, "a card") for maker in makers])
    monkeypatch.setattr(findings, "backend_names", lambda: backends)
    monkeypatch.setattr(findings, "local_gpus", list)
    found = findings.examine(DeviceFlags())
    assert len(found["advice"]) == bool(advice)
    assert advice is None or advice in format_findings(found)
    assert ("--force-reinstall" in format_findings(found)) == ("GGML" in str(advice))
    assert ("--index-url" in format_findings(found)) == ("GGML" in str(advice))
