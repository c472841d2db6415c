"""`check` finds faults that were planted in the bundled drafter."""

import pytest

from eagle3_convert import Overrides
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.rewiring import rewire
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.check.recording import Recorder
from eagle3_gguf.check.scoring import Scorer
from eagle3_gguf.check.suspects import search, suspects_of
from eagle3_gguf.models.defaults import EXAMPLE_DRAFTER
from eagle3_gguf.text.prompt_files import read_prompts


@pytest.fixture(scope="module")
def diagnose(smollm, tmp_path_factory):
    folder, recorder = tmp_path_factory.mktemp("planted"), Recorder(smollm.prompter, range(1, 30), 2)
    prompts = [smollm.tokenize(case.prompt) for case in read_prompts(BUNDLED_PROMPTS)]
    samples = [
        recorder.record(prompt, each.tokens)
        for prompt, each in zip(prompts, recorder.answer(prompts, 80), strict=True)
    ]
    scorer = Scorer(recorder.context, 0, 2, 512)

    def run(fault):
        rewire(EXAMPLE_DRAFTER, planted := folder / "planted.gguf", fault)

        def score(overrides):
            rewire(planted, folder / "variant.gguf", overrides)
            return scorer.score(folder / "variant.gguf", samples)

        return search(
            suspects_of(read_header(planted), smollm.prompter.model), score, scorer.score(planted, samples)
        )[1]

    return run


@pytest.mark.parametrize(
    ("fault", "fix"),
    [
        ({}, {}),
        ({"taps": (3, 16, 28)}, {"taps": (2, 15, 27)}),
        ({"norm_output": True}, {"norm_output": False}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_planted_fault_is_found_and_a_sound_drafter_left_alone(diagnose, fault, fix):
    assert diagnose(Overrides(**fault)) == Overrides(**fix)
