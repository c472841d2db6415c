"""Contenders take turns, and their ratios come from their totals."""

from eagle3_gguf.bench.contenders import TimedAnswer, run_contenders
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.bench.report import summarise
from eagle3_gguf.text.prompt_files import read_prompts


def test_contenders_take_turns_and_ratios_come_from_totals(drafting):
    order = []

    def contender(name, seconds, accepted):
        return lambda prompt, limit: (
            order.append(name) or TimedAnswer([0] * 11, seconds, 2 * accepted, accepted)
        )

    contenders = {"plain": contender("p", 2, 0), "ours": contender("o", 1, 5), "peer": contender("s", 4, 4)}
    report = summarise(
        drafting, run_contenders(drafting, contenders, read_prompts(BUNDLED_PROMPTS)[1:4], 11), 11
    )
    assert "".join(order) == "pos" + "pos" + "osp" + "spo"  # the first turn warms up
    overall = report["overall"]
    assert (overall["speed_over_plain"], overall["speed_over_peer"], overall["accepted_over_peer"]) == (
        2,
        4,
        1.25,
    )
    assert (overall["ours"]["tokens_per_second"], overall["ours"]["acceptance_length"]) == (10, 2)
    assert {task: group["prompts"] for task, group in report["tasks"].items()} == {"chat": 2, "code": 1}
