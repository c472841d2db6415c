"""A drafter gets the graph that it needs or that the user asks for, and its memory is estimated."""

from contextlib import ExitStack

import pytest

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.graph import borrowing
from eagle3_gguf.llama.devices import HOST, Placement
from eagle3_gguf.llama.footprint import CACHE, COMPUTE, WEIGHTS
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.loading.pair import ModelFiles, open_pair
from tests.support import layer_options
from tests.support.decoders import build_drafter
from tests.support.eagle3_drafters import TOLERANCE, converted, draft_errors
from tests.support.gguf_files import edit_gguf
from tests.support.systems import needs_kernels


def is_ours(target, drafter, **flags):
    with Engine(target, drafter, threads=1, n_gpu_layers=0, **flags) as engine:
        return engine.draft_graph == "own"


@needs_kernels
def test_by_default_ours_runs_eagle3_on_our_kernels(tiny, block_files):
    assert is_ours(tiny.target, tiny.good)
    assert not is_ours(tiny.target, tiny.good, draft_graph="llama.cpp")
    assert not is_ours(tiny.target, tiny.good, stock_kernels=True)
    assert is_ours(tiny.target, tiny.good, stock_kernels=True, draft_graph="own")
    assert not is_ours(tiny.target, block_files["dflash"][1])


def test_a_graph_that_cannot_run_the_drafter_is_refused(tiny, block_files, small_models, tmp_path):
    normed = converted(layer_options.eagle3(tiny.model, "q/k norms")[0], tiny, tmp_path)[1]
    with_yarn = edit_gguf(tiny.good, tmp_path / "yarn.gguf", {"eagle3.rope.scaling.type": "yarn"})
    assert not is_ours(tiny.target, with_yarn)
    for drafter, graph, phrase in (
        (normed, "llama.cpp", "must be eagle3-gguf's own, because it has q/k norms. Drop"),
        (with_yarn, "own", "its RoPE scaling is yarn. Drop"),
        (block_files["v4"][1], "own", "DeepSeek-V4's layers. Drop"),
        (small_models["qwen2"], "own", "only for EAGLE-3, DFlash and DSpark"),
        (tiny.good, "ggml", "Give auto, own or llama.cpp"),
    ):
        with pytest.raises(Eagle3Error, match=phrase):
            is_ours(tiny.target, drafter, draft_graph=graph)


def footprint(tiny, stack, *, dry):
    layout = DeviceLayout(0, 0, draft_placement=Placement(draft_graph="own"))
    pair = open_pair(ModelFiles(tiny.target, tiny.good), layout, stack, dry=dry)
    sizes = {"slots": 2, "positions": 900, "drafts": 4, "window": 900, "threads": 1, "batch_size": 16}
    drafter = build_drafter(pair.drafter, TargetContext(pair.target, cells=8), **sizes)
    return pair.drafter.footprint, drafter.footprint


def test_a_dry_load_gives_the_sizes_of_a_real_one(tiny):
    with ExitStack() as stack:
        weights, context = footprint(tiny, stack, dry=True)
        assert (weights, context) == footprint(tiny, stack, dry=False)
    assert weights[HOST, WEIGHTS] == pytest.approx(tiny.good.stat().st_size, rel=0.05)
    assert context[HOST, CACHE] == 2048 * 2 * 64 * 2  # cells, keys and values, channels, and bytes
    assert context[HOST, COMPUTE] > 16 * 2048 * 2  # the masks


def test_the_targets_head_is_copied_only_if_it_cannot_be_found(tiny, monkeypatch):
    with ExitStack() as stack:
        if borrowing._TENSOR_LISTS.get(borrowing.sys.platform):
            assert footprint(tiny, stack, dry=True)[1][HOST, WEIGHTS] == 0
        monkeypatch.setattr(borrowing, "_TENSOR_LISTS", {})
        assert (
            footprint(tiny, stack, dry=True)[1][HOST, WEIGHTS] == tiny.model.tensors["lm_head.weight"].nbytes
        )
    assert max(draft_errors(tiny, tiny.good_folder, tiny.good, graph="own")) < TOLERANCE
