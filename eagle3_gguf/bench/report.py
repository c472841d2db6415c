"""Speed ratios and acceptance, for each task and overall."""

from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from eagle3_gguf.bench.race import Run

if TYPE_CHECKING:
    from eagle3_gguf.engine import Engine


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def _totals(runs: list[Run], name: str) -> dict[str, Any]:
    answers = [run.answers[name] for run in runs]
    # The first token comes with the prompt, outside the timing.
    tokens = sum(max(len(answer.tokens) - 1, 0) for answer in answers)
    accepted = sum(answer.accepted for answer in answers)
    return {
        "tokens_per_second": _ratio(tokens, sum(answer.seconds for answer in answers)),
        "acceptance_length": _ratio(tokens, tokens - accepted),
        "draft_n": sum(answer.drafted for answer in answers),
        "draft_n_accepted": accepted,
        "same_as_plain": sum(run.answers[name].tokens == run.answers["plain"].tokens for run in runs),
    }


def _group(runs: list[Run]) -> dict[str, Any]:
    totals = {name: _totals(runs, name) for name in runs[0].answers}
    speeds = {name: total["tokens_per_second"] for name, total in totals.items()}
    ratios = {f"speed_over_{name}": _ratio(speeds["ours"], speeds[name]) for name in speeds if name != "ours"}
    if "peer" in totals:
        ratios["accepted_over_peer"] = _ratio(
            totals["ours"]["draft_n_accepted"], totals["peer"]["draft_n_accepted"]
        )
    return {"prompts": len(runs), **totals, **ratios}


def summarise(engine: "Engine", runs: list[Run], max_tokens: int) -> dict[str, Any]:
    tasks = dict.fromkeys(run.task for run in runs)
    return {
        "settings": {
            "model": engine.model_path.name,
            "draft": engine.draft_path and engine.draft_path.name,
            "chain": engine.chain if engine.draft_path else 0,
            "kernels": engine.kernels,
            "threads": engine.threads,
            "max_tokens": max_tokens,
        },
        "tasks": {task: _group([run for run in runs if run.task == task]) for task in tasks},
        "overall": _group(runs),
    }


# A heading, the way to its figure, and how to print it.
_COLUMNS = (
    ("Plain\ntok/s", ("plain", "tokens_per_second"), "{:.1f}"),
    ("Ours\ntok/s", ("ours", "tokens_per_second"), "{:.1f}"),
    ("Over\nplain", ("speed_over_plain",), "{:.2f}x"),
    ("Over\npeer", ("speed_over_peer",), "{:.2f}x"),
    ("Over peer\nplain", ("speed_over_peer_plain",), "{:.2f}x"),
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
        print(f"Drafted tokens accepted: ours {ours}, the peer's {peers}.", flush=True)
