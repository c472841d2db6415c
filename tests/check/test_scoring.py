"""`check` scores a drafter as real chains would, and does not take chance for a finding."""

import numpy as np

from eagle3_gguf.check.recording import Recorder
from eagle3_gguf.check.scoring import SCORED_DEPTH, AcceptanceScore, Scorer
from tests.support.prompts import PROMPT


def test_scores_are_what_real_chains_would_accept(tiny, drafting):
    recorder = Recorder(drafting.prompter, (2, 4, 5), 1)
    answer = recorder.answer([PROMPT], 64)[0].tokens
    (accepted,) = (
        Scorer(recorder.context, 0, 1, 512).score(tiny.good, [recorder.record(PROMPT, answer)]).accepted
    )
    pieces = list(drafting.stream(PROMPT, temperature=0, max_tokens=64))
    starts = np.cumsum([len(piece.tokens) for piece in pieces]) - 1
    rounds = [
        (start, len(piece.tokens) - 1)
        for start, piece in zip(starts, pieces[1:], strict=False)
        if start < len(accepted)
    ]
    assert [accepted[start] for start, _ in rounds] == [count for _, count in rounds]
    assert len({count for _, count in rounds}) > 2


def test_chance_differences_are_not_findings():
    random, false_alarms = np.random.default_rng(0), 0
    for _ in range(300):
        # Neighbouring positions are correlated, as in real text.
        one, other = (
            AcceptanceScore([random.integers(0, SCORED_DEPTH + 1, 30).repeat(3) for _ in range(8)])
            for _ in range(2)
        )
        false_alarms += one.beats(other)
    assert false_alarms <= 1
    assert AcceptanceScore(
        [np.minimum(each + (random.random(90) < 0.2), SCORED_DEPTH) for each in one.accepted]
    ).beats(one)
