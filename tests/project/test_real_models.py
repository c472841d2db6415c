"""Drafts speed up published models of a billion parameters and more, and leave their text alone."""

import pytest
from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import read_header
from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.models.cache import cached_general_drafter
from eagle3_gguf.models.defaults import TARGET_OF_LONE_DRAFTER
from eagle3_gguf.models.general import GENERAL_DRAFTERS
from eagle3_gguf.text.prompt_files import read_prompts
from scripts.bench_alignment import compare
from tests.support.generation import greedy
from tests.support.real_models import converted_by_llama_cpp

pytestmark = pytest.mark.slow

MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct"]
PASSAGE = (
    "The lighthouse keeper climbed the ninety steps every evening, trimmed the wick, polished the great "
    "lens, and wrote the weather in a green notebook before the first fishing boats came home."
)
COPYING = f"Repeat this sentence exactly, and say nothing else:\n\n{PASSAGE}"


@pytest.fixture(scope="module", params=MODELS)
def engines(request):
    """Gives an engine with default drafting, and one with --no-draft."""
    path = converted_by_llama_cpp(request.param)
    with Engine(path, ctx_size=512) as drafting, Engine(path, ctx_size=512, no_draft=True) as plain:
        yield drafting, plain


@pytest.mark.parametrize(
    ("prompt", "phrase"),
    [(COPYING, "lighthouse"), ("What is the capital of France?", "Paris")],
    ids=["copy", "question"],
)
def test_drafted_greedy_text_is_plain_decodings(engines, prompt, phrase):
    drafted, expected = (greedy(engine, prompt, max_tokens=96) for engine in engines)
    assert drafted.tokens == expected.tokens
    assert phrase in drafted.text
    assert drafted.stats.draft_n > 0 == expected.stats.draft_n


def test_the_lookup_gets_tokens_accepted_on_a_copying_prompt(engines):
    result = greedy(engines[0], COPYING, max_tokens=48)
    assert engines[0].draft_path is None
    assert result.stats.draft_n_accepted > len(result.tokens) / 2


def test_cache_types_that_would_abort_llama_cpp_are_refused_and_the_remedy_works(engines):
    path = engines[0].model_path
    with pytest.raises(Eagle3Error, match="Use -ctv f16"):
        Engine(path, ctx_size=512, cache_type_k="q8_0", cache_type_v="q8_0")
    with Engine(path, ctx_size=512, cache_type_k="q8_0") as engine:
        assert "Paris" in greedy(engine, "What is the capital of France?", max_tokens=24).text


def test_a_small_model_with_another_vocabulary_loses_under_a_twentieth_at_the_seams(engines):
    cases = read_prompts(BUNDLED_PROMPTS)[::3]
    live, replayed = compare(engines[0].model_path, TARGET_OF_LONE_DRAFTER, cases, 64)
    assert live > 0.95 * replayed > 2


def test_the_general_drafter_is_quantised_with_its_importance_matrix_and_drafts(engines):
    path = cached_general_drafter(GENERAL_DRAFTERS[-1], lambda _: None)
    assert read_header(path).tensors["token_embd.weight"].type == TensorType.Q5_0
    with Engine(engines[0].model_path, path, ctx_size=512, chain=3) as engine:
        drafted, expected = (greedy(each, "Why is the sky blue?") for each in (engine, engines[1]))
    assert drafted.tokens == expected.tokens
    assert drafted.stats.acceptance_length > 2
