"""This module computes and prints speed ratios and acceptance, for each task and overall."""

import sys
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from eagle3_gguf.bench.contenders import GREEDY, Flags, PromptAnswers, drafting_flags, tokens_per_second
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.results import Stats

if TYPE_CHECKING:
    from eagle3_gguf.engine import Engine


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def _engine_totals(stats: list[Stats]) -> dict[str, Any]:
    """Returns the figures that only our own engines report."""
    counts = ([fraction * each.drafted_rounds for fraction in each.acceptance_by_depth] for each in stats)
    drafted_rounds = sum(each.drafted_rounds for each in stats)
    return {
        "acceptance_by_depth": [sum(depth) / drafted_rounds for depth in zip_longest(*counts, fillvalue=0.0)],
        "graph_reuse": _ratio(
            sum(each.graph_reuse * each.rounds for each in stats), sum(each.rounds for each in stats)
        ),
        "python_share": _ratio(
            sum(each.python_seconds for each in stats), sum(each.seconds for each in stats)
        ),
    }


def _totals(runs: list[PromptAnswers], name: str) -> dict[str, Any]:
    answers = [run.answers[name] for run in runs]
    stats = [answer.stats for answer in answers if answer.stats]
    tokens = sum(max(len(answer.tokens) - 1, 0) for answer in answers)
    accepted = sum(answer.accepted for answer in answers)
    return {
        "tokens_per_second": tokens_per_second(answers),
        "acceptance_length": _ratio(tokens, tokens - accepted),
        "draft_n": sum(answer.drafted for answer in answers),
        "draft_n_accepted": accepted,
        "same_as_plain": sum(run.answers[name].tokens == run.answers["plain"].tokens for run in runs),
        **(_engine_totals(stats) if stats else {}),
    }


def _speed_with_prefill(runs: list[PromptAnswers], name: str) -> float | None:
    answers = [run.answers[name] for run in runs]
    seconds = sum(answer.prompt_seconds + answer.seconds for answer in answers)
    return _ratio(sum(len(answer.tokens) for answer in answers), seconds)


def _summarise_group(runs: list[PromptAnswers]) -> dict[str, Any]:
    totals = {name: _totals(runs, name) for name in runs[0].answers}
    speeds = {name: total["tokens_per_second"] for name, total in totals.items()}
    ratios = {f"speed_over_{name}": _ratio(speeds["ours"], speeds[name]) for name in speeds if name != "ours"}
    with_prefill = {name: _speed_with_prefill(runs, name) for name in totals}
    ours = with_prefill.pop("ours")
    ratios |= {f"speed_over_{name}_with_prefill": _ratio(ours, speed) for name, speed in with_prefill.items()}
    if "peer" in totals:
        ratios["accepted_over_peer"] = _ratio(
            totals["ours"]["draft_n_accepted"], totals["peer"]["draft_n_accepted"]
        )
    return {"prompts": len(runs), **totals, **ratios}


def summarise(
    engine: "Engine",
    runs: list[PromptAnswers],
    max_tokens: int,
    sampling: Sampling = GREEDY,
    tuned: Flags | None = None,
) -> dict[str, Any]:
    """Returns the report as a JSON object. `tuned` holds the flags that `peer_tuned` ran with, if any."""
    tasks = dict.fromkeys(run.task for run in runs)
    report: dict[str, Any] = {
        "settings": {
            "model": engine.model_path.name,
            "draft": engine.draft_path and engine.draft_path.name,
            "chain": (engine.draft_path and engine.chain) or 0,
            "device": engine.device,
            "kernels": engine.kernels,
            "threads": engine.threads,
            "max_tokens": max_tokens,
            "temperature": sampling.temperature,
        },
        "tasks": {task: _summarise_group([run for run in runs if run.task == task]) for task in tasks},
        "overall": (overall := _summarise_group(runs)),
    }
    flags = {"peer_plain": (), "peer": drafting_flags(engine), "peer_tuned": tuned or ()}
    if peers := [name for name in flags if name in overall]:
        best = max(peers, key=lambda name: overall[name]["tokens_per_second"] or 0)
        report["peer_best"] = {"contender": best, "flags": list(flags[best])}
        for group in (*report["tasks"].values(), overall):
            group["speed_over_peer_best"] = group[f"speed_over_{best}"]
            group["speed_over_peer_best_with_prefill"] = group[f"speed_over_{best}_with_prefill"]
    return report


# Each column has a heading, the keys that lead to its figure, and a format.
_COLUMNS = (
    ("Plain\ntok/s", ("plain", "tokens_per_second"), "{:.1f}"),
    ("Ours\ntok/s", ("ours", "tokens_per_second"), "{:.1f}"),
    ("Over\nplain", ("speed_over_plain",), "{:.2f}x"),
    ("With\nprefill", ("speed_over_plain_with_prefill",), "{:.2f}x"),
    ("Over\npeer", ("speed_over_peer",), "{:.2f}x"),
    ("Over peer\nplain", ("speed_over_peer_plain",), "{:.2f}x"),
    ("Over peer\nbest", ("speed_over_peer_best",), "{:.2f}x"),
    ("Accept.\nlength", ("ours", "acceptance_length"), "{:.2f}"),
    ("Peer's\nlength", ("peer", "acceptance_length"), "{:.2f}"),
)


def _cell(group: dict[str, Any], keys: tuple[str, ...], form: str) -> str:
    value: Any = group
    for key in keys:
        value = value[key]
    return "-" if value is None else form.format(value)


def print_report(report: dict[str, Any]) -> None:
    overall = report["overall"]
    columns = [column for column in _COLUMNS if column[1][0] in overall]
    table = Table("Task", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, _, _ in columns:
        table.add_column(heading, justify="right")
    for task, group in [*report["tasks"].items(), ("overall", overall)]:
        table.add_row(Text(task), *(_cell(group, keys, form) for _, keys, form in columns))
    Console().print(table)
    print(
        f"\n{overall['ours']['same_as_plain']} of {overall['prompts']} answers equal those of plain decoding."
    )
    if "peer" in overall:
        ours, peers = (overall[name]["draft_n_accepted"] for name in ("ours", "peer"))
        print(f"Drafted tokens accepted: ours {ours}, the peer's {peers}.")
        print(f"The peer's best of those raced: {' '.join(report['peer_best']['flags']) or 'its defaults'}")
    if (fraction := overall["ours"].get("python_share")) is not None:
        print(f"Time in Python, outside llama.cpp: {fraction:.1%}.")
    if (reuse := overall["ours"].get("graph_reuse")) is not None:
        print(f"Rounds that reused the target's graph: {reuse:.0%}.")
    for name, peaks in report.get("memory", {}).items():
        added, peak = (f"{peaks[key] / 1e6:.0f} MB" for key in ("drafter_bytes", "drafting_bytes"))
        print(f"Peak memory ({name}): {peak}, of which drafting adds {added}.")
    for name in overall:
        if name.startswith("without_"):
            speed = _cell(overall, (name, "tokens_per_second"), "{:.1f}")
            gain = _cell(overall, (f"speed_over_{name}",), "{:.2f}x")
            print(f"Without the {name.removeprefix('without_')}: {speed} tok/s. Ours is {gain} that.")
    sys.stdout.flush()
