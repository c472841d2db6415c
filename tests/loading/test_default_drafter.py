"""A target that is given no drafter gets the best that can be had, and one line names it."""

import logging

import pytest

from eagle3_gguf import Engine
from eagle3_gguf.loading import default_drafter
from eagle3_gguf.models import general, known
from eagle3_gguf.models.general import GENERAL_DRAFTERS, GeneralDrafter, general_drafters_for
from tests.support.generation import greedy

pytestmark = pytest.mark.usefixtures("tiny_general")


@pytest.fixture
def tiny_general(small_models, monkeypatch, caplog):
    """Makes a tiny model the general drafter of every target. The tests of the hub cover its download."""
    monkeypatch.setattr(general, "GENERAL_DRAFTERS", (GeneralDrafter("org/small", "Q5_0", 0),))
    monkeypatch.setattr(default_drafter, "cached_general_drafter", lambda *_: small_models["qwen2"])
    caplog.set_level(logging.INFO)


def chosen(caplog, *models, **options):
    """Returns the drafter's file and the line about it."""
    caplog.clear()
    with Engine(*models, threads=1, **options) as engine:
        (line,) = [
            each.message
            for each in caplog.records
            if each.name.endswith(".load") and each.levelname == "INFO"
        ]
        return engine.draft_path, line


def test_the_order_is_trained_then_head_then_bundled_then_general(
    tiny, small_models, targets_with_heads, monkeypatch, caplog
):
    with_head = targets_with_heads["glm4moe"]
    assert chosen(caplog, tiny.target) == (
        small_models["qwen2"],
        "Drafting with the small model small and the lookup.",
    )
    assert chosen(caplog, tiny.target, "none") == (None, "With no drafter, the lookup drafts alone.")
    assert chosen(caplog, tiny.target, tiny.random, chain=2) == (tiny.random, f"Drafting with {tiny.random}.")
    monkeypatch.setattr(known, "KNOWN_TARGETS", (known.KnownTarget("org/target", 64, 8),))
    monkeypatch.setattr(default_drafter, "cached_bundled_drafter", lambda *_: tiny.good)
    assert chosen(caplog, tiny.target) == (tiny.good, "Drafting with the bundled drafter and the lookup.")
    assert chosen(caplog, with_head)[0] == with_head
    monkeypatch.setattr(default_drafter, "trained_drafter", lambda _: tiny.random)
    assert chosen(caplog, tiny.target)[0] == tiny.random


def test_a_general_drafter_that_measured_faster_wins_unless_the_chain_is_fixed(
    tiny, small_models, monkeypatch, caplog
):
    monkeypatch.setattr(
        known, "KNOWN_TARGETS", (known.KnownTarget("org/target", 64, 8, general_is_faster=True),)
    )
    monkeypatch.setattr(default_drafter, "cached_bundled_drafter", lambda *_: tiny.good)
    assert chosen(caplog, tiny.target)[0] == small_models["qwen2"]
    assert chosen(caplog, tiny.target, chain=3)[0] == tiny.good


def test_a_damaged_trained_drafter_gives_way_to_the_next(tiny, small_models, tmp_path, monkeypatch, caplog):
    (tmp_path / "cut.gguf").write_bytes(tiny.good.read_bytes()[:100])
    monkeypatch.setattr(default_drafter, "trained_drafter", lambda _: tmp_path / "cut.gguf")
    assert chosen(caplog, tiny.target)[0] == small_models["qwen2"]
    assert "Your drafter is not available" in caplog.text


@pytest.mark.parametrize("ctx_size", [None, 2048])
def test_with_no_room_for_it_the_lookup_drafts(tiny, plain, monkeypatch, caplog, ctx_size):
    with Engine(tiny.target, "none", threads=1) as alone:
        size = sum(alone.fit.footprint.values())
    monkeypatch.setattr("eagle3_gguf.loading.memory_fit._SPARE_SHARE", 0)
    monkeypatch.setattr("eagle3_gguf.loading.memory_fit.available_memory", lambda: size)
    with Engine(tiny.target, threads=1, ctx_size=ctx_size) as engine:
        assert (engine.draft_path, engine.ctx_size, engine.lookup) == (None, 2048, True)
        assert greedy(engine).tokens == greedy(plain).tokens
    assert "no room for a drafter" in caplog.text
    assert "To fit the free memory" not in caplog.text


def test_one_that_is_sure_not_to_fit_is_not_fetched(tiny, small_models, monkeypatch, caplog):
    fetched, size = [], tiny.target.stat().st_size
    drafters = (
        GeneralDrafter("org/large", "Q5_0", 0, 2 * size),
        GeneralDrafter("org/small", "Q5_0", 0, size),
    )
    monkeypatch.setattr(general, "GENERAL_DRAFTERS", drafters)
    monkeypatch.setattr(
        default_drafter,
        "cached_general_drafter",
        lambda each, _: fetched.append(each.name) or small_models["qwen2"],
    )
    monkeypatch.setattr("eagle3_gguf.loading.load.available_memory", lambda: 2 * size)
    assert chosen(caplog, tiny.target)[0] == small_models["qwen2"]
    assert "no room for it" in caplog.text
    chosen(caplog, tiny.target, fit=False)
    assert fetched == ["small", "large"]


def test_it_is_sized_to_the_target_and_a_cheap_target_gets_none(monkeypatch):
    monkeypatch.setattr(general, "GENERAL_DRAFTERS", GENERAL_DRAFTERS)
    sizes = [
        [each.name.split("-")[1] for each in general_drafters_for(size)] for size in (0.45e9, 1.9e9, 20e9)
    ]
    assert sizes == [[], ["135M"], ["360M", "135M"]]
    assert all(each.imatrix.is_file() for each in GENERAL_DRAFTERS)


def test_it_never_pushes_a_layer_of_the_target_off_its_device(tiny, workers, worker_names, monkeypatch):
    flags = {"rpc": workers, "device": worker_names[0], "device_draft": worker_names[0], "ctx_size": 512}
    with Engine(tiny.target, "none", threads=1, **flags) as alone:
        size = sum(size for (device, _), size in alone.fit.footprint.items() if device == worker_names[0])
    monkeypatch.setattr("eagle3_gguf.loading.memory_fit._device_room", lambda _: size)
    with Engine(tiny.target, threads=1, **flags) as engine:
        assert (engine.draft_path, engine.n_gpu_layers) == (None, alone.n_gpu_layers)
