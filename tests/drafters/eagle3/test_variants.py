"""Each variant of EAGLE-3 drafts as the float32 reference does."""

import json

import numpy as np
import pytest
import torch

from eagle3_convert import Eagle3Error
from eagle3_convert.eagle3.wiring import Wiring
from eagle3_convert.readers.gguf_header import read_header
from eagle3_gguf import Engine
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from tests.support.commands import run_cli
from tests.support.decoders import build_drafter, open_model
from tests.support.eagle3_drafters import (
    TOLERANCE,
    assert_guesses_match,
    converted,
    draft_errors,
    reference_for,
    true_features,
)
from tests.support.eagle3_variants import (
    VARIANTS,
    checkpoint_of,
)
from tests.support.generation import greedy
from tests.support.gguf_files import edit_gguf, read_gguf
from tests.support.systems import needs_kernels, require_kernels


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_matches_the_reference_and_says_what_llama_server_lacks(
    tiny, tmp_path, caplog, name, graph
):
    (checkpoint, taps), steps = checkpoint_of(tiny, name), VARIANTS[name][1]
    if "last_tap" in steps:
        require_kernels()
    folder, path = converted(checkpoint, tiny, tmp_path)
    assert max(draft_errors(tiny, folder, path, taps, batch_size=8, graph=graph)) < TOLERANCE
    assert read_gguf(path)[0].get("eagle3.host.steps", []) == steps
    assert ("needs eagle3-gguf" in caplog.text) == bool(steps)


@pytest.mark.parametrize(
    "name", ["fc_norm", "norm_output", "fc bias", "sliding window", "two taps normed together"]
)
def test_without_its_cpu_operation_it_would_not(tiny, tmp_path, name):
    checkpoint, taps = checkpoint_of(tiny, name)
    folder, path = converted(checkpoint, tiny, tmp_path)
    stripped = dict.fromkeys(f"eagle3.host.{key}" for key in ("steps", "fc_bias", "sliding_window"))
    assert (
        max(draft_errors(tiny, folder, edit_gguf(path, tmp_path / "stock.gguf", stripped), taps))
        > 5 * TOLERANCE
    )


def test_a_sliding_window_holds_at_every_node_of_a_tree(tiny, tmp_path):
    folder, path = converted(checkpoint_of(tiny, "sliding window")[0], tiny, tmp_path)
    reference, text, chance = reference_for(folder, tiny.model), list(range(30, 70)), np.random.default_rng(1)
    features = true_features(tiny.folder, text)
    with LlamaModel(tiny.target) as target, open_model(path) as model:
        drafter = build_drafter(
            model,
            TargetContext(target, cells=8),
            slots=2,
            positions=64,
            drafts=4,
            window=64,
            threads=1,
            width=3,
        )
        slot, seen = 0, 0
        for length in (3, 5, 6, 20, 21, 24, 39):
            drafter.observe(slot, text[seen + 1 : length + 1], features[seen:length])
            paths, guesses = [[]], [drafter.begin([slot])[slot]]
            for _ in range(4):
                for path, its_guesses in zip(paths, guesses, strict=True):
                    assert_guesses_match(
                        its_guesses,
                        reference.rollout(text[: length + 1], torch.tensor(features[:length]), path)[-1],
                    )
                steps = [(int(chance.integers(len(paths))), int(chance.integers(3, 259))) for _ in range(3)]
                paths, guesses = (
                    [[*paths[parent], token] for parent, token in steps],
                    drafter.deepen({slot: steps})[slot],
                )
            drafter.copy(slot, 1 - slot)
            slot, seen = (1 - slot if length % 2 else slot), length


@pytest.mark.parametrize(
    "name",
    ["five normed taps", pytest.param("a tap after the last layer", marks=needs_kernels), "sliding window"],
)
def test_the_planner_runs_it(tiny, plain, tmp_path, name):
    with Engine(
        tiny.target, converted(checkpoint_of(tiny, name)[0], tiny, tmp_path, "q8_0")[1], threads=1, parallel=2
    ) as engine:
        prompt = list(range(3, 250))
        assert greedy(engine, prompt).tokens == greedy(plain, prompt).tokens


def test_a_file_from_before_cpu_operations_or_from_after_ours(tiny, tmp_path):
    older = edit_gguf(tiny.random, tmp_path / "older.gguf", {"eagle3.dialect": None, "eagle3.tap_rule": None})
    assert Wiring.read(read_header(older)) == Wiring((2, 4, 5), 64)
    assert "not recorded" in json.loads(run_cli("inspect", older, "--json").stdout)["tap_rule"]
    with pytest.raises(Eagle3Error, match=r"'novel'.*Update"):
        Engine(tiny.target, edit_gguf(tiny.random, tmp_path / "newer.gguf", {"eagle3.host.steps": ["novel"]}))
