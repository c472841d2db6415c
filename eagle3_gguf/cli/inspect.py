"""Defines the `eagle3-gguf inspect` command."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from eagle3_convert import inspection
from eagle3_gguf.cli import options

_LABELS = {
    "tap_rule": "Why those taps",
    "has_mtp_head": "Has an MTP head",
    "rope_base": "RoPE base",
    "host_steps": "CPU-side operations",
    "doubts": "Warnings",
    "most_drafts": "Max draft tokens",
    "llama_server": "Stock llama-server",
    "bytes": "Size of its tensors",
    "norm_before_residual": "norm_before_residual",
    "norm_before_fc": "norm_before_fc",
}


def inspect(
    source: Annotated[
        str,
        Argument(
            help="A GGUF, a checkpoint folder or a Hugging Face id, bare or after -hf.", show_default=False
        ),
    ],
    target: Annotated[
        str | None,
        Option(
            metavar="MODEL", help="A drafter's target, to work out its taps and check that the two match."
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Describe a drafter or a target, without loading it."""
    report = inspection.inspect(source, target)
    if as_json:
        print(json.dumps(report))
        return
    for key, value in report.items():
        if value is not None and key != "runs_in_llama_server":
            # Text from a file must not send control sequences to the terminal.
            shown = "".join(each if each.isprintable() else "?" for each in _format_value(key, value))
            print(f"{_LABELS.get(key, key.replace('_', ' ').capitalize()):22}{shown}")


def _format_value(key: str, value: Any) -> str:
    if key == "bytes":
        return f"{value / 1e6:,.1f} MB"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return (" " if key == "doubts" else ", ").join(map(str, value)) or "none"
    return f"{value:,.12g}" if isinstance(value, int | float) else str(value)
