"""Every variant of block drafter proposes the very tokens that it does in llama-server."""

import os
import re
import time
from itertools import pairwise

import pytest

from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import GREEDY, ask_engine, ask_peer, drafting_flags, peer_arguments
from eagle3_gguf.bench.peer import start_peer
from eagle3_gguf.drafters.block import lattice_drafter
from eagle3_gguf.drafters.block.lattice_context import LatticeContext
from tests.support.block_variants import VARIANTS
from tests.support.crowds import text_of
from tests.support.generation import watch_plans
from tests.support.tiny_models import VOCABULARY

DRAFTS, ROUNDS = 3, 30
MASK = VOCABULARY - 1
PROMPT = text_of(0, 20)


def batches_in(log):
    """Returns the tokens of each batch that llama.cpp has printed, by the position of its first."""
    rows = [
        tuple(map(int, row))
        for row in re.findall(rb"(\d+): id = +(\d+) \(.*?\), pos = +(\d+)", log, re.DOTALL)
    ]
    starts = [index for index, (row, _, _) in enumerate(rows) if row == 0]
    batches = [(rows[a][2], [token for _, token, _ in rows[a:b]]) for a, b in pairwise([*starts, len(rows)])]
    # The drafter's own blocks are full of masks.
    return {start: tokens for start, tokens in batches if tokens[1:3] != [MASK] * 2}


@pytest.fixture
def equal_rounds(tiny, llama_server, monkeypatch):
    """Gives a function that returns in how many of `ROUNDS` rounds both sides verify the same drafts."""
    monkeypatch.setenv("LLAMA_BATCH_DEBUG", "2")

    def count(path):
        plans = watch_plans(monkeypatch)
        with Engine(tiny.target, path, threads=1, chain=DRAFTS, ctx_size=256) as engine:
            ours = ask_engine(engine, GREEDY, PROMPT, 2 * ROUNDS)
            with start_peer(llama_server, [*peer_arguments(engine, drafting_flags(engine)), "-v"]) as peer:
                assert ask_peer(peer, GREEDY, PROMPT, 2 * ROUNDS).tokens == ours.tokens
                log, deadline = b"", time.monotonic() + 60
                while b"eval time" not in log and time.monotonic() < deadline:  # Another thread writes it.
                    time.sleep(0.02)
                    log = os.pread(peer.log.fileno(), 1 << 26, 0)
        theirs = [tokens for start, tokens in batches_in(log).items() if start >= len(PROMPT)]
        chains = [plan.tree.tokens for plan in plans if len(plan.tree) == DRAFTS + 1][:ROUNDS]
        assert len({tuple(chain[1:]) for chain in chains}) > ROUNDS // 2
        return sum(chain in theirs for chain in chains)

    return count


@pytest.mark.parametrize("kind", [*VARIANTS, "mistral"])
def test_llama_server_drafts_the_same_tokens(variant_files, equal_rounds, kind):
    assert equal_rounds(variant_files[kind][1]) >= ROUNDS - 2  # A few may meet a near tie.


@pytest.mark.parametrize("kind", ["dflash2", "lilicorr"])
def test_that_comparison_catches_a_walk_that_ignores_the_previous_draft(
    variant_files, equal_rounds, monkeypatch, kind
):
    right = lattice_drafter._guesses_after

    def after_the_first(lattice, row, _=None):
        return right(lattice, row, lattice.tokens[row - 1, 0])

    monkeypatch.setattr(lattice_drafter, "_guesses_after", after_the_first)
    assert equal_rounds(variant_files[kind][1]) < ROUNDS - 8


def test_that_comparison_catches_a_scorer_that_gets_a_stale_state(variant_files, equal_rounds, monkeypatch):
    right, seen = LatticeContext._block_states, []
    monkeypatch.setattr(
        LatticeContext, "_block_states", lambda *args: seen.append(right(*args)) or seen[-2:][0]
    )
    assert equal_rounds(variant_files["lilicorr"][1]) < ROUNDS - 8
