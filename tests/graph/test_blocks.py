"""DFlash and DSpark draft on our graph as the float32 reference does, with biases too."""

import json
from contextlib import ExitStack

import numpy as np
import pytest

from eagle3_gguf import Engine
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.config.limits import DRAFT_GRAPHS
from eagle3_gguf.drafters.block.graph import BlockGraphContext
from eagle3_gguf.llama.devices import Placement
from eagle3_gguf.loading.layout import DeviceLayout, choose_layout
from tests.support.block_drafters import BUILDERS, converted, drive, errors, opened, reference_of
from tests.support.commands import run_cli
from tests.support.generation import greedy
from tests.support.gguf_files import edit_gguf
from tests.support.layer_options import with_biases

KINDS = ("dflash", "sliding", "dspark", "speculators")
TOLERANCES = (0.03, 0.003, 0.03)


def matches(tiny, folder, path, **flags):
    with ExitStack() as stack:
        layout = choose_layout(DeviceFlags.parse(draft_graph="own", **flags), stack)
        with opened(tiny.target, path, layout=layout) as drafter:
            assert isinstance(drafter.context, BlockGraphContext)
            return bool((errors(reference_of(folder, tiny.model), drive(drafter)) < TOLERANCES).all())


@pytest.fixture(scope="module")
def biased(tiny, tmp_path_factory):
    return {
        kind: converted(with_biases(BUILDERS[kind](tiny.model)), tiny.target, tmp_path_factory.mktemp(kind))
        for kind in KINDS
    }


@pytest.mark.parametrize("kind", KINDS)
def test_it_matches_with_and_without_biases(tiny, block_files, biased, kind):
    assert matches(tiny, *block_files[kind])
    assert matches(tiny, *biased[kind])


@pytest.mark.parametrize("kind", ["sliding", "speculators"])
def test_it_matches_on_a_worker(tiny, biased, workers, worker_names, kind):
    assert matches(tiny, *biased[kind], rpc=workers, device=worker_names[0], device_draft=worker_names[0])


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("settings", [{"rope_is_neox_style": False}, {"is_causal": True}, {}], ids=str)
def test_variants_with_sinks_and_an_attention_bias_match(tiny, tmp_path, settings, flash):
    checkpoint = with_biases(BUILDERS["dflash"](tiny.model, **settings), ["attention bias"])
    sinks = checkpoint.tensors["layers.0.self_attn.q_proj.bias"][:4] + 3
    checkpoint.tensors["layers.1.self_attn.attention_sink_bias"] = sinks
    assert matches(tiny, *converted(checkpoint, tiny.target, tmp_path), flash_attn=flash)


@pytest.mark.parametrize("lost", ["blk.0.attn_k.bias", "blk.1.attn_output.bias", "blk.1.ffn_gate.bias"])
def test_the_comparison_catches_a_lost_bias(tiny, biased, tmp_path, lost):
    folder, path = biased["dflash"]
    assert not matches(tiny, folder, edit_gguf(path, tmp_path / "wrong.gguf", tensors={lost: None}))


def test_scales_are_applied_as_llama_cpp_applies_them(tiny, block_files, tmp_path):
    head = {
        "output.weight": 64 * tiny.model.tensors["lm_head.weight"],
        "output.scale": np.full(1, 1 / 64, "f"),
    }
    target = edit_gguf(tiny.target, tmp_path / "target.gguf", tensors=head)
    scales = {"dflash.embedding_scale": 3.0, "dflash.attention.value_scale": 0.5}
    path, logits = edit_gguf(block_files["dflash"][1], tmp_path / "scaled.gguf", scales), []
    for graph in DRAFT_GRAPHS:
        with opened(
            target, path, layout=DeviceLayout(0, 0, draft_placement=Placement(draft_graph=graph))
        ) as drafter:
            logits.append(drive(drafter, gains=(9,))[0].logits)
    np.testing.assert_allclose(*logits, atol=0.03)


def test_blocks_that_share_a_pass_draft_as_they_do_alone(tiny, biased):
    with opened(tiny.target, biased["speculators"][1], slots=3) as drafter:
        features = np.random.default_rng(0).normal(size=(3, 9, drafter.context.feature_width)).astype("f")
        for slot in range(3):
            drafter.observe(slot, [20 + slot] * (7 + slot), features[slot, : 7 + slot])
        together = drafter.propose(dict.fromkeys(range(3), 4))
        for slot, tree in together.items():
            alone = drafter.propose({slot: 4})[slot]
            assert alone.tokens == tree.tokens
            np.testing.assert_allclose(alone.scores, tree.scores, rtol=0.01)
    assert len({tuple(tree.tokens[1:]) for tree in together.values()}) == 3


def test_it_runs_with_no_flag_and_says_that_llama_server_cannot(tiny, plain, tmp_path, caplog):
    folder, path = converted(with_biases(BUILDERS["dflash"](tiny.model)), tiny.target, tmp_path, "q8_0")
    assert "Stock llama-server cannot run this drafter" in caplog.text
    assert (
        "an attention bias and an MLP bias"
        in json.loads(run_cli("inspect", folder, "--json").stdout)["graph"]
    )
    with Engine(tiny.target, path, threads=1, chain=3, parallel=2) as engine:
        result = greedy(engine)
        assert (result.tokens, engine.peer_draft_type) == (greedy(plain).tokens, None)
        assert isinstance(engine._scheduler._decoder.drafter.context, BlockGraphContext)
