"""Our graph drafts as the float32 reference does, with each option of a layer alone and with all together."""

import json
import re
from contextlib import ExitStack

import numpy as np
import pytest

from eagle3_convert import Eagle3Error
from eagle3_gguf import Engine
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.graph import layers, runner
from eagle3_gguf.loading.layout import DeviceLayout, choose_layout
from tests.support import layer_options, tiny_models
from tests.support.commands import run_cli
from tests.support.eagle3_drafters import TOLERANCE, converted, draft_errors, worst_node_of_trees
from tests.support.generation import greedy
from tests.support.gguf_files import edit_gguf, read_gguf


@pytest.fixture(scope="module")
def everything(tiny, tmp_path_factory):
    checkpoint, taps = layer_options.eagle3(tiny.model, "all together")
    return *converted(checkpoint, tiny, tmp_path_factory.mktemp("everything")), taps


@pytest.mark.parametrize("case", layer_options.CASES)
def test_chains_and_trees_match_the_reference(tiny, tmp_path, caplog, case):
    checkpoint, taps = layer_options.eagle3(tiny.model, case)
    folder, path = converted(checkpoint, tiny, tmp_path)
    assert "needs eagle3-gguf's own graph. Stock llama-server" in caplog.text
    assert max(draft_errors(tiny, folder, path, taps, batch_size=8)) < TOLERANCE
    assert worst_node_of_trees(tiny.target, tiny.model, folder, path, DeviceLayout(0, 0)) < TOLERANCE


@pytest.mark.parametrize(
    "flags",
    [{}, {"flash_attn": False}, {"n_gpu_layers": 0, "n_gpu_layers_draft": -1}, {"n_gpu_layers_draft": 0}],
    ids=str,
)
def test_on_a_worker_it_matches_with_a_head_of_its_own_or_the_targets(
    tiny, everything, workers, worker_names, flags
):
    with ExitStack() as stack:
        both = {"device": worker_names[0], "device_draft": worker_names[0], "draft_graph": "own"}
        layout = choose_layout(DeviceFlags.parse(rpc=workers, **both, **flags), stack)
        for folder, path in (everything[:2], (tiny.good_folder, tiny.good)):
            assert worst_node_of_trees(tiny.target, tiny.model, folder, path, layout) < 2 * TOLERANCE


def test_it_matches_on_stock_kernels(tiny, everything):
    assert max(draft_errors(tiny, *everything, stock_kernels=True)) < 2 * TOLERANCE


@pytest.mark.parametrize(
    "fault",
    [
        *(f"blk.{layer}.attn_{x}_norm.weight" for layer, x in ((0, "q"), (1, "k"))),
        *(f"blk.1.{name}.bias" for name in ("attn_q", "attn_k", "attn_v", "attn_output")),
        *(f"blk.0.ffn_{name}.bias" for name in ("gate", "up", "down")),
        "eagle3.hidden_activation",
        "eagle3.attention.sliding_window_pattern",
        "eagle3.host.sliding_window",
        "eagle3.rope.scaling.attn_factor",
        "rope_freqs.weight",
    ],
)
def test_the_comparison_catches_a_part_that_is_left_out(tiny, everything, tmp_path, fault):
    folder, path, _ = everything
    neutral = np.ones(64, "f") if "_norm" in fault else None
    changes = ({fault: None}, {}) if fault.startswith("eagle3.") else ({}, {fault: neutral})
    wrong = edit_gguf(path, tmp_path / "wrong.gguf", changes[0], tensors=changes[1])
    assert worst_node_of_trees(tiny.target, tiny.model, folder, wrong, DeviceLayout(0, 0)) > 3 * TOLERANCE


def test_an_engine_answers_as_the_target_does_and_reuses_its_graphs(tiny, plain, everything):
    with Engine(tiny.target, everything[1], threads=1, chain=3) as engine:
        assert greedy(engine).tokens == greedy(plain).tokens
        context = engine._scheduler._decoder.drafter.context
        built = context._runner.graphs_built
        assert greedy(engine).tokens == greedy(plain).tokens
        assert context._runner.graphs_built <= built + 2 < context.graphs_reused
        assert engine.peer_draft_type is None
    with pytest.raises(Eagle3Error, match="closed"):
        context.encode(np.zeros((1, context.feature_width), np.float32))


def test_inspect_says_which_graph_a_drafter_needs(tiny, everything):
    for source in everything[:2]:
        report = json.loads(run_cli("inspect", source, "--json").stdout)
        assert "several layers and q/k norms and an attention bias" in report["graph"]
        assert not report["runs_in_llama_server"]
    assert "graph" not in json.loads(run_cli("inspect", tiny.good, "--json").stdout)


@pytest.mark.parametrize(
    ("keys", "tensors", "phrase"),
    [
        ({}, {"blk.1.ffn_up.weight": None}, "has no blk.1.ffn_up.weight"),
        ({}, {"blk.0.attn_q_norm.weight": None}, "has no blk.0.attn_q_norm.weight"),
        ({}, {"blk.0.attn_q.bias": np.zeros(7, "f")}, r"attn_q.bias has the shape \[7\]"),
        ({}, {"blk.0.novel.weight": np.zeros(7, "f")}, "unknown tensor, blk.0.novel"),
        ({}, {"rope_freqs.weight": np.ones(2, "f")}, "rope_freqs.weight has the shape"),
        ({"eagle3.hidden_activation": "novel"}, {}, "activation is 'novel'"),
        ({"eagle3.rope.freq_base": 0.0}, {}, "not positive"),
        ({"eagle3.attention.sliding_window_pattern": [True]}, {}, "entry for each layer"),
        ({"eagle3.block_count": 17}, {}, "over 16 layers"),
    ],
)
def test_a_damaged_file_is_refused(tiny, everything, tmp_path, keys, tensors, phrase):
    with pytest.raises(Eagle3Error, match=f"cannot be run: .*{phrase}"):
        Engine(tiny.target, edit_gguf(everything[1], tmp_path / "damaged.gguf", keys, tensors=tensors))


def test_graphs_that_are_dropped_are_built_again(tiny, everything, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_GRAPHS", 1)
    assert worst_node_of_trees(tiny.target, tiny.model, *everything[:2], DeviceLayout(0, 0)) < TOLERANCE


@pytest.mark.parametrize("lacking", [("FLASH_ATTN_EXT",), ("TOP_K",), ("FLASH_ATTN_EXT", "TOP_K"), ("ROPE",)])
def test_a_device_that_lacks_an_operation_gets_another_or_is_refused(
    tiny, everything, workers, worker_names, monkeypatch, lacking
):
    real = runner.call

    def call(name, *arguments):
        is_lacking = name == "backend_dev_supports_op" and real("op_desc", arguments[1]).decode() in lacking
        return False if is_lacking else real(name, *arguments)

    monkeypatch.setattr(runner, "call", call)
    with ExitStack() as stack:
        flags = DeviceFlags.parse(rpc=workers, device=worker_names[0], device_draft=worker_names[0])
        layout = choose_layout(flags, stack)
        if "ROPE" in lacking:
            stack.enter_context(pytest.raises(Eagle3Error, match=r"cannot compute the ROPE.*-ngld 0"))
        assert worst_node_of_trees(tiny.target, tiny.model, *everything[:2], layout) < 2 * TOLERANCE


def test_each_activation_has_the_number_that_ggml_gives_it(llama_sources):
    names = re.findall(r"GGML_GLU_OP_(\w+),", (llama_sources / "ggml/include/ggml.h").read_text("utf-8"))
    assert {activation: names[number] for activation, number in layers._GATED_UNITS.items()} == {
        "relu": "REGLU",
        "gelu_pytorch_tanh": "GEGLU",
        "silu": "SWIGLU",
        "gelu": "GEGLU_ERF",
        "quick_gelu": "GEGLU_QUICK",
    }


def test_fused_biases_are_split(tiny, tmp_path):
    checkpoint, _ = layer_options.eagle3(tiny.model, "attention bias")
    expected = read_gguf(converted(checkpoint, tiny, tmp_path / "apart")[1])[1]
    for kind in ("weight", "bias"):
        parts = [checkpoint.tensors.pop(f"layers.0.self_attn.{x}_proj.{kind}") for x in "qkv"]
        checkpoint.tensors[f"layers.0.self_attn.qkv_proj.{kind}"] = np.concatenate(parts)
    np.testing.assert_equal(read_gguf(converted(checkpoint, tiny, tmp_path)[1])[1], expected)


def test_an_unknown_setting_in_the_drafters_own_section_is_named(tiny, tmp_path, caplog):
    own = {"norm_before_fc": False, "use_last_layernorm": True, "residual_gain": 2}
    converted(tiny_models.drafter(tiny.model, eagle_config=own), tiny, tmp_path)
    assert 'ignores: "residual_gain": 2. ' in caplog.text
