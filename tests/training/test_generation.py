"""The answerer records what a fresh pass over the same tokens computes, however it schedules them."""

import numpy as np
import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.training.generation import Answerer
from eagle3_gguf.training.questions import MAX_QUESTION, Question
from tests.support.architectures import make_target
from tests.support.generation import decode_all
from tests.support.gguf_files import edit_gguf, read_gguf
from tests.support.systems import tapping
from tests.training.test_collect import TAPS, assert_records

CONTEXT, ANSWER = 256, 12
CLOSING = [40, 41, 42]


def questions_with_prefixes(count, prefix_length, closing=()):
    """Returns questions that each start with one of three prefixes, and then differ."""
    random = np.random.default_rng(0)
    prefixes = random.integers(50, 200, (3, prefix_length)).tolist()
    return [
        Question(key, prefixes[key % 3] + random.integers(50, 200, 1 + key % 9).tolist(), list(closing))
        for key in range(count)
    ]


def answerer_of(model, questions, seed=0):
    return Answerer(model, TAPS, questions, context=CONTEXT, longest_answer=ANSWER, threads=1, seed=seed)


def answer_all(answerer):
    """Returns the samples, and checks each pass against `most_in_a_step`."""
    samples = []
    while not answerer.done:
        most = answerer.tokens_in_flight + answerer.most_in_a_step
        samples += (finished := answerer.step())
        assert answerer.tokens_in_flight + sum(len(each.record) for each in finished) <= most
    return samples


def assert_equal_to_fresh_passes(model, samples):
    context = TargetContext(model, cells=CONTEXT, outputs=CONTEXT, taps=TAPS)
    for sample in samples:
        context.truncate(0, 0)
        logits = decode_all(context, sample.record.tokens.tolist())
        assert_records(sample, context.features(range(len(logits))), logits)


@pytest.mark.parametrize("memory", [1e12, 0])
def test_prefixes_from_the_prompt_cache_have_their_records(tiny, monkeypatch, memory):
    monkeypatch.setattr("eagle3_gguf.training.generation.available_memory", lambda: memory)
    questions = questions_with_prefixes(60, 100)
    with LlamaModel(tiny.target) as model:
        samples = answer_all(answerer_of(model, questions))
        assert sorted(sample.key for sample in samples) == list(range(60))
        for sample in samples:
            assert sample.record.tokens[: sample.prompt_length].tolist() == questions[sample.key].tokens
        assert_equal_to_fresh_passes(model, samples)


def test_a_common_prefix_is_not_prefilled_again(tiny, monkeypatch):
    with LlamaModel(tiny.target) as model:
        answerer, sizes = answerer_of(model, questions_with_prefixes(30, 100)), []
        decode = answerer.context.decode
        monkeypatch.setattr(
            answerer.context, "decode", lambda batch: (sizes.append(len(batch)), decode(batch))
        )
        samples = answer_all(answerer)
    assert sum(len(sample.record) for sample in samples) - sum(sizes) > 25 * 99


@pytest.mark.parametrize("architecture", tapping(["gemma3", "qwen35", "mamba"]))
def test_a_question_that_the_target_completes_is_closed_and_answered(tiny, tmp_path, architecture):
    with LlamaModel(make_target(architecture, tiny, tmp_path)) as model:
        questions = questions_with_prefixes(10, 20, CLOSING)
        samples = answer_all(answerer_of(model, questions))
        assert len(samples) == 10
        for sample in samples:
            prompt, opening = (
                sample.record.tokens[: sample.prompt_length].tolist(),
                questions[sample.key].tokens,
            )
            assert prompt[: len(opening)] == opening
            assert prompt[-len(CLOSING) :] == CLOSING
            assert len(prompt) <= len(opening) + MAX_QUESTION + len(CLOSING)
            assert len(sample.record) <= len(prompt) + ANSWER
        assert_equal_to_fresh_passes(model, samples)


def test_questions_that_fill_the_whole_kv_cache_are_answered_in_turn(tiny, monkeypatch):
    monkeypatch.setattr("eagle3_gguf.training.generation.available_memory", lambda: 0)
    questions = [Question(key, [50 + key] * (CONTEXT - ANSWER)) for key in range(3)]
    with LlamaModel(tiny.target) as model:
        samples = answer_all(answerer_of(model, questions))
    assert [len(sample.record) for sample in samples] == [CONTEXT] * 3


def test_unfinished_answers_are_the_starts_of_the_finished_ones(tiny):
    with LlamaModel(tiny.target) as model:
        answerer = answerer_of(model, questions_with_prefixes(4, 5))
        answerer.step()
        assert answerer.unfinished() == []
        for _ in range(3):
            answerer.step()
        starts = answerer.unfinished()
        finished = {sample.key: sample.record for sample in answer_all(answerer)}
    assert [len(start.record) - start.prompt_length for start in starts] == [3] * 4
    for start in starts:
        np.testing.assert_array_equal(start.record.codes, finished[start.key].codes[: len(start.record)])


def test_an_answer_follows_from_the_seed_and_the_question(tiny):
    questions = questions_with_prefixes(6, 5)
    with LlamaModel(tiny.target) as model:

        def last_answer(questions, seed):
            samples = answer_all(answerer_of(model, questions, seed))
            return next(sample.record.tokens.tolist() for sample in samples if sample.key == 5)

        assert last_answer(questions, 0) == last_answer(questions[5:], 0) != last_answer(questions, 1)


def test_a_target_that_computes_nan_is_refused(tiny, tmp_path):
    name = "output_norm.weight"
    weights = {name: read_gguf(tiny.target)[1][name].data * np.nan}
    with LlamaModel(edit_gguf(tiny.target, tmp_path / "broken.gguf", None, weights)) as model:
        answerer = answerer_of(model, questions_with_prefixes(2, 5))
        with pytest.raises(Eagle3Error, match="computes NaN or infinity"):
            answerer.step()
