"""Defines the `eagle3-gguf list`, `pull` and `rm` commands."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from eagle3_convert.files.inputs import describe_size
from eagle3_gguf.cli import options

_HEADINGS = ("NAME", "KIND", "SIZE", "OWNER", "DRAFTER")


def list_models(as_json: options.AsJson = False) -> None:
    """List the models on this machine, including Ollama's, llama.cpp's and LM Studio's."""
    # The hub's client would slow the start of every other command.
    from eagle3_gguf.loading.listing import list_stored
    from eagle3_gguf.models.origins import MODEL

    models = list_stored()
    if as_json:
        print(json.dumps({"models": [asdict(each) | {"path": str(each.path)} for each in models]}))
        return
    if not models:
        print(
            "There are no models on this machine yet. Get one with: eagle3-gguf pull org/name",
            file=sys.stderr,
        )
        return
    rows = [_HEADINGS]
    for each in models:
        drafter = each.drafter or ("the lookup alone" if each.kind == MODEL else "")
        rows.append((each.name, each.kind, describe_size(each.size), each.owner, drafter))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _show("  ".join(map(str.ljust, row, widths)).rstrip())


def pull(
    model: Annotated[str, Argument(help="The target, written as for -m.", show_default=False)],
    draft: options.Draft = None,
) -> None:
    """Download and convert a model and its drafter, so that they run offline."""
    from eagle3_gguf.loading.sources import ModelSources

    sources = ModelSources.locate(model, draft, no_draft=False)
    target, drafter = sources.target_file(), sources.drafter_file()
    _show(f"Model    {target}")
    _show(f"Drafter  {drafter or 'none, so the lookup will draft alone'}")


def rm(
    names: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="A name that `list` shows, or org/name for all that came from that repository.",
            show_default=False,
        ),
    ],
    checkpoint_only: Annotated[
        bool,
        Option("--checkpoint-only", help="Remove the downloaded weights, and keep the GGUFs made from them."),
    ] = False,
) -> None:
    """Remove models that eagle3-gguf converted or downloaded. Other programs' files stay."""
    from eagle3_gguf.models.removal import remove, why_it_is_kept

    removal = remove(names, checkpoint_only=checkpoint_only)
    for model, size in removal.removed:
        _show(f"Removed {model.name} ({model.kind or 'GGUF'}, {describe_size(size)})")
    for model in removal.kept:
        _show(f"Kept: {why_it_is_kept(model)}")


def _show(line: str) -> None:
    # A file's name must not send control sequences to the terminal.
    print("".join(each if each.isprintable() else "?" for each in line))
