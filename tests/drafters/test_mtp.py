"""A target's own MTP head drafts for it."""

import pytest

from eagle3_convert.inspection import inspect
from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.drafters.mtp.checks import MTP_ARCHITECTURES
from tests.support.architectures_with_heads import WITH_HEADS, make_target_with_head
from tests.support.commands import assert_refused, run_cli
from tests.support.crowds import assert_as_alone, crowd, text_of
from tests.support.generation import greedy
from tests.support.gguf_files import edit_gguf, read_gguf
from tests.support.prompts import chat_of
from tests.support.serving import CHAT, start_server


def test_serve_takes_llama_servers_type_for_the_drafter(targets_with_heads):
    with start_server(
        "-m", targets_with_heads["glm4moe"], "--spec-type", "draft-mtp", "--chain", 2, "-t", 1
    ) as server:
        assert server.call(CHAT, chat_of(max_tokens=30))[1]["timings"]["draft_n_accepted"] > 0
    assert_refused(
        run_cli("serve", "-m", targets_with_heads["glm4moe"], "--spec-type", "draft-dspark", "--port", 0),
        "not supported",
    )


def test_every_architecture_whose_head_we_use_is_tested():
    assert sorted(MTP_ARCHITECTURES) == sorted(WITH_HEADS)


@pytest.mark.parametrize("architecture", WITH_HEADS)
def test_a_targets_own_head_drafts_unasked_and_leaves_the_text_alone(targets_with_heads, architecture):
    path = targets_with_heads[architecture]
    with Engine(path, no_draft=True, threads=1) as plain:
        with Engine(path, threads=1, no_lookup=True, ctx_size=400, parallel=2) as engine:
            assert engine.draft_type == "draft-mtp"
            result, sequences = greedy(engine, text_of(0, 150)), crowd(engine, 1, count=5)
        assert result.tokens == greedy(plain, text_of(0, 150)).tokens
        assert_as_alone(sequences, plain)
    assert 3 < result.stats.draft_n_accepted < result.stats.draft_n


def test_a_head_can_be_declined_missing_or_in_a_file_of_its_own(tiny, targets_with_heads, tmp_path):
    path, head = targets_with_heads["qwen35"], make_target_with_head("qwen35", tiny, tmp_path, only_head=True)
    lost = dict.fromkeys(name for name in read_gguf(path)[1] if name.startswith("blk.8."))
    headless = edit_gguf(path, tmp_path / "headless.gguf", tensors=lost)
    assert [inspect(each)["has_mtp_head"] for each in (path, headless)] == [True, False]
    for files in ((path, "none"), (headless,)):
        with Engine(*files, threads=1) as engine:
            assert engine.draft_type is None
    with Engine(path, threads=1, chain=3) as whole, Engine(headless, head, threads=1, chain=3) as apart:
        assert greedy(whole).stats.acceptance_by_depth == greedy(apart).stats.acceptance_by_depth
    with pytest.raises(Eagle3Error, match="is a drafter, not a target"):
        Engine(head)
    with pytest.raises(Eagle3Error, match="head of a qwen35 model"):
        Engine(tiny.target, head)
