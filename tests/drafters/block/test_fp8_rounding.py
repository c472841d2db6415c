"""DeepSeek's drafters round their keys and values to FP8 as the reference does."""

import numpy as np
import pytest
import torch

from eagle3_convert import Eagle3Error
from eagle3_gguf import Engine
from eagle3_gguf.drafters.block import fp8_rounding
from eagle3_gguf.reference.block_folder import load_block_reference
from eagle3_gguf.reference.number_formats import rounded_to_fp8
from tests.support import tiny_blocks
from tests.support.block_drafters import converted, drive, errors, tables_of
from tests.support.commands import assert_refused, run_cli

# This bounds the median error in a row's logits. A value near the middle of two steps can round either way.
TOLERANCE = 0.03


def test_both_roundings_give_the_same_bits():
    random = np.random.default_rng(0)
    rows = random.normal(size=(300, 150)) * 2.0 ** random.integers(-22, 0, (300, 150))
    rows = (rows * 2.0 ** random.integers(-20, 20, (300, 1))).astype(np.float32)
    rows[:3] = 0
    rows[0, :5] = 448, 17, 19, 3 * 2.0**-10, 2.0**-10  # The last four are ties.
    rows[1, :2] = 449, 2.0**-9  # The first doubles the scale.
    expected = torch.cat([*map(rounded_to_fp8, torch.from_numpy(rows).split(64, dim=1))], dim=1)
    fp8_rounding.round_to_fp8(rows)
    assert np.array_equal(rows, expected.numpy())
    assert rows[0, :5].tolist() == [448, 16, 20, 2.0**-8, 0]
    assert rows[1, :2].tolist() == [448, 0]


@pytest.fixture(scope="module", params=["4", "4.1"])
def files(request, tiny, tmp_path_factory):
    checkpoint = tiny_blocks.deepseek(tiny.model, request.param, head_dim=128)
    # llama.cpp rounds the inputs of routed experts to 8 bits, which would hide the cache's rounding.
    for name, tensor in checkpoint.tensors.items():
        if ".experts." in name and name.endswith("w2.weight"):
            tensor.zero_()
    return converted(checkpoint, tiny.target, tmp_path_factory.mktemp("fp8"))


def median_errors(tiny, files, *, stock_kernels=False):
    """Returns how far a drafter with an FP8 cache is from the references with and without one."""
    options = {"stock_kernels": stock_kernels, "threads": 1, "ctx_size": 256, "parallel": 2, "chain": 5}
    with Engine(tiny.target, files[1], draft_fp8_cache=True, **options) as engine:
        rounds = drive(engine._scheduler._decoder.drafter, gains=(3, 1, 9))
    references = (
        load_block_reference(files[0], *tables_of(tiny.model), fp8_cache=on) for on in (True, False)
    )
    return [np.median(errors(reference, rounds)[:, 0]) for reference in references]


@pytest.mark.parametrize("stock_kernels", [False, True])
def test_the_drafts_are_those_of_the_reference_that_rounds(tiny, files, stock_kernels):
    rounding, exact = median_errors(tiny, files, stock_kernels=stock_kernels)
    assert rounding < TOLERANCE < exact


@pytest.mark.parametrize("only", [b"kv_injected-", b"kv-"])
def test_the_comparison_catches_vectors_that_are_not_rounded(tiny, files, monkeypatch, only):
    monkeypatch.setattr(fp8_rounding, "_STORED", only)
    assert median_errors(tiny, files)[0] > TOLERANCE


def test_other_drafters_refuse_it(tiny, variant_files):
    for draft, phrase in ((variant_files["lfm2"][1], "is not one"), ("none", "there is no drafter")):
        with pytest.raises(Eagle3Error, match=phrase):
            Engine(tiny.target, draft, draft_fp8_cache=True)
    done = run_cli("generate", "-m", tiny.target, "-md", tiny.good, "--draft-fp8-cache", "Hi")
    assert_refused(done, "--draft-fp8-cache is only for")
