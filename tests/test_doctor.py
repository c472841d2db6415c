"""`doctor`, on this machine and on machines with other cards."""

import json
import os

import pytest

from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.doctor import findings, gpus
from eagle3_gguf.doctor.gpus import SystemGpu
from eagle3_gguf.doctor.report import format_findings
from eagle3_gguf.process.pin import PINNED_VERSION
from support import assert_refused, run_cli
from systems import needs_posix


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
    monkeypatch.setattr(findings, "find_cards", lambda: [SystemGpu(maker, "a card") for maker in makers])
    monkeypatch.setattr(findings, "backend_names", lambda: backends)
    monkeypatch.setattr(findings, "local_gpus", list)
    found = findings.examine(DeviceFlags())
    assert len(found["advice"]) == bool(advice)
    assert advice is None or advice in format_findings(found)
    assert ("--force-reinstall" in format_findings(found)) == ("GGML" in str(advice))


@needs_posix("shell scripts")
def test_cards_are_found_on_the_bus_and_by_their_driver(tmp_path, monkeypatch):
    bus = {"0": ("0x030000", "0x8086"), "1": ("0x030200", "0x10de"), "2": ("0x020000", "0x8086")}
    for slot, (kind, maker) in (bus | {"3": ("0x030000", "0x1234")}).items():
        (folder := tmp_path / "pci" / slot).mkdir(parents=True)
        (folder / "class").write_text(f"{kind}\n")
        (folder / "vendor").write_text(f"{maker}\n")
    monkeypatch.setattr(gpus, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(gpus.platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    assert [card.name for card in gpus.find_gpus()] == ["NVIDIA GPU at 1", "Intel GPU at 0"]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA T4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert [card.name for card in gpus.find_gpus()] == ["NVIDIA T4", "Intel GPU at 0"]
