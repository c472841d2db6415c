"""The default model and the bundled drafter, end to end."""

import json

from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS, read_prompts
from support import edit_gguf, run_cli

PROMPTS = [case.prompt for case in read_prompts(BUNDLED_PROMPTS) if case.task in ("chat", "code", "maths")]


def acceptance_length(engine):
    stats = [engine.generate(prompt, temperature=0, max_tokens=48).stats for prompt in PROMPTS]
    return 1 + sum(each.draft_n_accepted for each in stats) / sum(each.rounds for each in stats)


def test_the_command_answers_with_no_model_given(smollm):
    done = run_cli("generate", "What is the capital of France?", "--temp", 0, "-n", 40, "--json")
    reply = json.loads(done.stdout)
    assert "Paris" in reply["text"]
    assert reply["stats"]["draft_n_accepted"] > 0


def test_an_answer_ends_at_eos(smollm):
    result = smollm.generate("Reply with one word: yes or no. Is water wet?", temperature=0, max_tokens=200)
    assert (result.finish_reason, result.tokens[-1]) == ("stop", 2)
    assert "<|im_end|>" not in result.text


def test_the_bundled_drafter_keeps_its_acceptance_and_wrong_taps_would_not(smollm, tmp_path):
    floor = 1.85
    assert acceptance_length(smollm) > floor
    miswired = edit_gguf(smollm.draft_path, tmp_path / "d.gguf", {"eagle3.target_layers": [27, 15, 2]})
    with Engine(smollm.model_path, miswired, ctx_size=512, chain=3) as engine:
        assert acceptance_length(engine) < floor


def test_greedy_output_equals_plain_decoding(smollm):
    with Engine(no_draft=True, ctx_size=512) as plain:
        for prompt in PROMPTS[::2]:
            ours, expected = (e.generate(prompt, temperature=0, max_tokens=48) for e in (smollm, plain))
            assert ours.tokens == expected.tokens


def test_characters_split_across_tokens_stream_whole(smollm):
    pieces = list(smollm.stream("🦙 日本語\n" * 12 + "🦙", raw=True, temperature=0, max_tokens=40))
    text = "".join(piece.text for piece in pieces)
    assert text == pieces[-1].result.text
    assert "🦙 日本語" in text
    assert "\ufffd" not in text[:-1]
