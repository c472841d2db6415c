"""GPUs are found on the PCI bus and through their drivers."""

import os

from eagle3_gguf.doctor import gpus
from tests.support.systems import needs_posix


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
