"""Draft models, MTP heads and Gemma 4's assistant draft as they do in llama-server."""

from contextlib import ExitStack
from functools import partial
from operator import eq

import pytest

from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import GREEDY, ask_engine, drafting_flags, start_peer_contender
from eagle3_gguf.drafters.assistant.drafter import AssistantDrafter
from eagle3_gguf.drafters.stepping import WholeTextDrafter
from tests.support.crowds import text_of


def counts_beside_the_peer(engine, llama_server):
    ours, theirs = [], []
    for prompt in (text_of(seed, 3) for seed in range(12)):
        # A new server each time, since it pairs a text's first token with the last state of the text before.
        with ExitStack() as stack:
            theirs.append(
                start_peer_contender(llama_server, engine, GREEDY, drafting_flags(engine), stack)(prompt, 24)
            )
        ours.append(ask_engine(engine, GREEDY, prompt, 24))
    return [[(each.tokens, each.drafted, each.accepted) for each in side] for side in (ours, theirs)]


@pytest.mark.parametrize("architecture", ["qwen35", "glm4moe", "deepseek2", "mimo2", "draft model"])
def test_llama_server_drafts_the_same(tiny, small_models, targets_with_heads, llama_server, architecture):
    files = (
        (tiny.target, small_models["qwen2"])
        if architecture == "draft model"
        else (targets_with_heads[architecture],)
    )
    with Engine(*files, threads=1, chain=3, ctx_size=256) as engine:
        ours, theirs = counts_beside_the_peer(engine, llama_server)
    assert sum(accepted for *_, accepted in ours) > 50
    assert sum(one == other for one, other in zip(ours, theirs, strict=True)) >= 11  # one may meet a near tie


def test_that_comparison_catches_a_head_that_misses_the_first_token(
    targets_with_heads, llama_server, monkeypatch
):
    opening = WholeTextDrafter.open
    monkeypatch.setattr(WholeTextDrafter, "open", lambda self, slot, token: opening(self, slot, 9))
    with Engine(targets_with_heads["glm4moe"], threads=1, chain=3, ctx_size=256) as engine:
        ours, theirs = counts_beside_the_peer(engine, llama_server)
    assert sum(one == other for one, other in zip(ours, theirs, strict=True)) < 11


def test_an_assistant_drafts_the_same_unless_it_is_given_the_wrong_state(gemma, llama_server, monkeypatch):
    prompts, observe = [text_of(seed, 3 + 4 * seed) for seed in range(12)], AssistantDrafter.observe

    def counts(ask):
        return [
            (each.tokens, each.drafted, each.accepted) for each in (ask(prompt, 24) for prompt in prompts)
        ]

    with (
        Engine(gemma.target, gemma.assistant, threads=1, chain=3, ctx_size=256) as engine,
        ExitStack() as stack,
    ):
        theirs = counts(start_peer_contender(llama_server, engine, GREEDY, drafting_flags(engine), stack))
        ours = counts(partial(ask_engine, engine, GREEDY))
        monkeypatch.setattr(
            AssistantDrafter,
            "observe",
            lambda self, slot, tokens, rows: observe(self, slot, tokens, rows[::-1]),
        )
        miswired = counts(partial(ask_engine, engine, GREEDY))
    assert sum(accepted for *_, accepted in ours) > 50
    assert sum(map(eq, ours, theirs)) >= 11  # one may meet a near tie
    assert sum(map(eq, miswired, theirs)) < 9
