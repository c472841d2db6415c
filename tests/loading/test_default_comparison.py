"""A drafter and the default take turns on the same prompts, within the time and the memory."""

import itertools
import logging

import pytest

from eagle3_gguf import Engine
from eagle3_gguf.loading.default_comparison import compare_with_default
from eagle3_gguf.loading.speed_comparison import MIN_PROMPTS
from tests.support.prompts import random_cases

WARM_UP = 16


@pytest.fixture
def compare(tiny):
    """Gives a function that returns a comparison, and its timed answers with the engines that were open."""

    def compare(seconds=1e6, **changes):
        answers, opened = [], set()

        class Watched(Engine):
            def __init__(self, **arguments):
                super().__init__(**arguments)
                opened.add(self)

            def generate(self, prompt, **options):
                if options["max_tokens"] > WARM_UP:
                    answers.append((self.draft_path, self.chain, len(opened)))
                return super().generate(prompt, **options | {"max_tokens": 12})

            def close(self):
                opened.remove(self)
                super().close()

        def tokenize(engine):
            return [engine.tokenize(case.prompt) for case in random_cases(7)]

        arguments = {"model": tiny.target, "draft": tiny.good, "threads": 1, "ctx_size": 256} | changes
        comparison = compare_with_default(Watched, arguments, tokenize, seconds)
        assert not opened
        return comparison, answers

    return compare


def test_they_alternate_and_the_default_has_no_drafting_flags(compare, tiny, caplog):
    caplog.set_level(logging.INFO)
    comparison, answers = compare(chain=2)
    ours, default = (tiny.good, 2), (None, None)
    assert [answer[:2] for answer in answers[:6]] == [ours, default, default, ours, ours, default]
    assert (comparison.default, len(comparison.speeds), answers[-1][2]) == ("the lookup alone", 7, 2)
    assert caplog.messages[0] == "The default drafter is the lookup alone."
    assert len(caplog.messages) == 2


def test_the_time_ends_it_once_there_are_enough_prompts(compare, monkeypatch):
    monkeypatch.setattr("eagle3_gguf.loading.default_comparison.monotonic", itertools.count().__next__)
    assert len(compare(seconds=1)[0].speeds) == MIN_PROMPTS


def test_with_memory_for_one_engine_only_one_is_ever_open(compare, tiny, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    with Engine(tiny.target, tiny.good, threads=1, ctx_size=256) as engine:
        free = 1.2 * sum(engine.fit.footprint.values())
    monkeypatch.setattr("eagle3_gguf.loading.memory_fit.available_memory", lambda: free)
    comparison, answers = compare()
    assert (len(comparison.speeds), {answer[2] for answer in answers}) == (7, {1})
    assert "only one at a time" in caplog.text


def test_the_default_is_not_compared_with_itself(compare, targets_with_heads):
    target = targets_with_heads["glm4moe"]
    assert compare(model=target, draft=target) == (None, [])
