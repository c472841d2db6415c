"""The kernels compute rightly and are batch-invariant, with every instruction set that this machine has."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.readers.gguf_header import NewerType
from eagle3_gguf.ggml.workbench import workbench
from eagle3_gguf.kernels.backend import TYPES
from eagle3_gguf.kernels.selection import variants
from tests.support.kernel_cases import Attention, Product
from tests.support.systems import require_kernels

require_kernels()

each_type = pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)


@pytest.fixture(params=variants())
def kernels(request):
    return variants()[request.param]


def assert_independent_of_company(case, kernels, together):
    for threads in (2, 3, 5):
        assert np.array_equal(case.run(kernels, threads), together)
    random = np.random.default_rng(0)
    for count in {min(count, len(together)) for count in (1, 2, 3, 4, 9)}:
        tokens = random.choice(len(together), count, replace=False)
        assert np.array_equal(case.only(tokens).run(kernels), together[tokens])


def test_every_type_that_a_matrix_can_have_is_covered():
    others = {kind.name for kind in (*TensorType, *NewerType) if kind not in TYPES}
    assert others == {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}  # llama.cpp multiplies none of these.


@each_type
def test_products_match_float64_for_1_to_70_tokens(kernels, kind):
    for seed in range(70):
        case = Product.random(kind, seed)
        case.check(case.run(kernels))


@each_type
def test_a_tokens_product_is_the_same_in_any_batch_on_any_threads(kernels, kind):
    for seed in (4, 10, 69):
        case = Product.random(kind, seed)
        assert_independent_of_company(case, kernels, case.run(kernels))


@each_type
def test_each_token_gets_its_own_experts_in_any_batch(kernels, kind):
    for seed, matrices in ((0, 2), (1, 32), (4, 8), (9, 3), (40, 4), (69, 5)):
        case = Product.random(kind, seed, matrices=matrices)
        case.check(together := case.run(kernels))
        assert_independent_of_company(case, kernels, together)


@pytest.mark.parametrize("skipped", [[1], [0, 1, 2, 3]])
def test_an_expert_of_minus_one_gives_zeros(kernels, skipped):
    case = Product.random(TensorType.Q8_0, 10, matrices=4)
    is_skipped = np.isin(case.experts, skipped)
    expected = case.run(kernels).reshape(*is_skipped.shape, -1)
    assert expected[is_skipped].any()
    expected[is_skipped] = 0
    output = replace(case, experts=np.where(is_skipped, -1, case.experts)).run(kernels, 2)
    assert np.array_equal(output.reshape(expected.shape), expected)


@each_type
def test_weights_that_stay_in_their_file_give_the_same_bits(kernels, kind):
    for seed in range(12):
        case = Product.random(kind, seed, matrices=1 + seed % 4)
        assert np.array_equal(replace(case, packed=False).run(kernels, 2), case.run(kernels))


@pytest.mark.slow
@each_type
def test_a_product_large_enough_to_be_cut_up_both_ways(kernels, kind):
    small = Product.random(kind, 1, tokens=130)
    taller, wider = 300 // small.blocks.shape[1], 4096 // small.inputs.shape[2]
    case = replace(small, blocks=np.tile(small.blocks, (taller, wider)), inputs=np.tile(small.inputs, wider))
    case.check(together := case.run(kernels))
    assert_independent_of_company(case, kernels, together)


@each_type
def test_packed_weights_still_give_their_rows_and_bytes(kernels, kind):
    case = Product.random(kind, 2)
    ids = np.random.default_rng(0).integers(0, case.blocks.shape[1], 9, dtype=np.int32)
    weights_type = kernels.weights_type()
    with kernels.selected(), workbench(kernels.backend.device, 2) as bench:
        table = bench.fill(bench.tensor(kind, case.weights.shape, weights_type), case.blocks)
        node = bench.operation("get_rows", table, bench.fill(bench.tensor(TensorType.I32, ids.shape), ids))
        bench.run(bench.graph(node))
        np.testing.assert_allclose(bench.read(node).view(np.float32), case.weights[0, ids].ravel(), rtol=1e-5)
        assert np.array_equal(bench.read(table), case.blocks.ravel())


@pytest.mark.parametrize("shape", [(1, 8, 1024), (70, 3, 333), (5, 1, 1)])
def test_each_row_is_scaled_by_its_own_factor(kernels, shape):
    random = np.random.default_rng(0)
    rows, factors = (random.normal(size=each).astype(np.float32) for each in (shape, (*shape[:2], 1)))
    with kernels.selected(), workbench(kernels.backend.device, 3) as bench:
        operands = [bench.fill(bench.tensor(TensorType.F32, each.shape), each) for each in (rows, factors)]
        bench.run(bench.graph(node := bench.operation("mul", *operands)))
        assert np.array_equal(bench.read(node).view(np.float32), (rows * factors).ravel())


@pytest.mark.parametrize("seed", range(60))
def test_attention_matches_float64_with_tree_masks_in_any_batch(kernels, seed):
    case = Attention.random(seed)
    case.check(together := case.run(kernels))
    assert_independent_of_company(case, kernels, together)


def test_the_checks_can_fail(kernels):
    product, attention = Product.random(TensorType.Q4_K, 1), Attention.random(1)
    mixture = Product.random(TensorType.IQ2_S, 1, matrices=4)
    for case, other in (
        (product, product.only([1, 0])),
        (mixture, replace(mixture, experts=(mixture.experts + 1) % 4)),
        (attention, replace(attention, soft_cap=attention.soft_cap + 1)),
        (attention, attention.only([0] * len(attention.mask))),
    ):
        with pytest.raises(AssertionError):
            case.check(other.run(kernels))
