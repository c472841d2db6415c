"""`check`, on faults planted in the bundled drafter."""

import json
import shlex

import numpy as np
import pytest

from eagle3_convert import Overrides
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.rewiring import rewire
from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.check.recording import Recorder
from eagle3_gguf.check.scoring import SCORED_DEPTH, AcceptanceScore, Scorer
from eagle3_gguf.check.suspects import search, suspects_of
from eagle3_gguf.check.templates import other_template
from eagle3_gguf.models.defaults import BUNDLED_DRAFTER
from eagle3_gguf.text.prompt_files import read_prompts
from support import PROMPT, assert_refused, edit_gguf, run_cli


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
        # Runs of luck, as in real text.
        one, other = (
            AcceptanceScore([random.integers(0, SCORED_DEPTH + 1, 30).repeat(3) for _ in range(8)])
            for _ in range(2)
        )
        false_alarms += one.beats(other)
    assert false_alarms <= 1
    assert AcceptanceScore(
        [np.minimum(each + (random.random(90) < 0.2), SCORED_DEPTH) for each in one.accepted]
    ).beats(one)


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
        rewire(BUNDLED_DRAFTER, planted := folder / "planted.gguf", fault)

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
def test_a_planted_fault_is_found_and_a_sound_drafter_left_alone(diagnose, fault, fix):
    assert diagnose(Overrides(**fault)) == Overrides(**fix)


@pytest.fixture
def few_prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes(
        "\r\n\r\n".join(f"Question {n}?" for n in range(6)).encode("utf-16")
    )
    return ["--prompts", path, "-t", 1]


def test_the_printed_command_mends_the_fault_and_the_status_says_so(tiny, tmp_path, few_prompts):
    rewire(tiny.good, faulty := tmp_path / "my drafter.gguf", Overrides(norm_before_residual=False))
    done = run_cli("check", "-m", tiny.target, "-md", faulty, *few_prompts)
    assert done.returncode == 3, done.stderr
    assert "is off, and should be on." in done.stdout
    (command,) = [shlex.split(line) for line in done.stdout.splitlines() if "eagle3-gguf convert" in line]
    assert run_cli(*command[1:], cwd=tmp_path).returncode == 0
    mended = tmp_path / "my drafter-fixed.gguf"

    again = run_cli("check", "-m", tiny.target, "-md", mended, "--json", *few_prompts)
    report = json.loads(again.stdout)
    assert (again.returncode, report["verdict"], report["faults"], report["fix"]) == (0, "sound", [], None)
    assert f"raises the acceptance length to {report['acceptance_length']:.2f}" in done.stdout
    assert report["acceptance_by_depth"] == sorted(report["acceptance_by_depth"], reverse=True)
    assert report["speedup"] == report["tokens_per_second"] / report["plain_tokens_per_second"]


def test_a_drafter_for_another_model_fails_and_none_is_an_error(tiny, few_prompts):
    done = run_cli("check", "-m", tiny.target, "-md", tiny.random, *few_prompts)
    assert (done.returncode, "almost never right" in done.stdout) == (3, True)
    assert_refused(run_cli("check", "-m", tiny.target), "no drafter", "-md")
    few_prompts[1].write_text("Only one")
    assert_refused(
        run_cli("check", "-m", tiny.target, "-md", tiny.good, *few_prompts), "too few", "--prompts"
    )


def test_another_template_is_tried_only_where_special_tokens_are_missing(tiny, plain, tmp_path):
    bare = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    (file := tmp_path / "bare.jinja").write_text(bare)
    assert other_template(plain.prompter) is None
    with Engine(tiny.target, no_draft=True, chat_template_file=file) as engine:
        assert "Leave out" in other_template(engine.prompter).remedy
    with Engine(
        edit_gguf(tiny.target, tmp_path / "t.gguf", {"tokenizer.chat_template": bare}), no_draft=True
    ) as engine:
        assert other_template(engine.prompter).prompter.tokenize("Hi") == plain.tokenize("Hi")
