"""The lookup speeds up published models of a billion parameters and more, and leaves their text alone."""

import pytest

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf import Engine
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
