"""Sequences run in the same passes without changing each other."""

from contextlib import ExitStack

from tests.support.decoders import build_chain_decoder, open_models
from tests.support.generation import greedy_sequence
from tests.support.prompts import PROMPT


def test_sequences_share_passes_without_changing_each_other(tiny, drafting):
    prompts = [PROMPT, list(range(10, 160)), PROMPT[:1]]
    with ExitStack() as stack:
        pair = open_models(tiny.target, tiny.good, stack)
        decoder = build_chain_decoder(pair, context_size=256, depth=4, threads=1, slots=3, batch_size=32)
        sequences = [greedy_sequence(pair.target, p, 30 + 5 * slot, slot) for slot, p in enumerate(prompts)]
        for _ in range(3):
            decoder.step(sequences)
        assert sequences[0].tally.rounds == 2  # it went on while the long prompt was being read
        assert 0 < sequences[1].cached < len(prompts[1]) - 1
        while unfinished := [sequence for sequence in sequences if sequence.finish_reason is None]:
            decoder.step(unfinished)
    for sequence, prompt in zip(sequences, prompts, strict=True):
        result = sequence.take_piece().result
        alone = drafting.generate(prompt, temperature=0, max_tokens=30 + 5 * sequence.slot)
        assert result.tokens == alone.tokens
        assert result.stats.acceptance_by_depth == alone.stats.acceptance_by_depth
