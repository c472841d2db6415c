"""Defines the `eagle3-gguf convert` command."""

import os
import shlex
from typing import Annotated

from typer import Argument, Option

from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.formats import DRAFTER_FORMATS
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.readers.sources import Gguf
from eagle3_convert.targets.conversion import is_convertible
from eagle3_convert.targets.facts import architecture_of
from eagle3_convert.writers.writer import OUTPUT_TYPES
from eagle3_gguf.models import conversion
from eagle3_gguf.models.writing import default_file_name


def convert(
    source: Annotated[
        str, Argument(help="A checkpoint folder or Hugging Face id, bare or after -hf.", show_default=False)
    ],
    target: Annotated[
        str | None,
        Option(
            metavar="MODEL", help="The drafter's target: a GGUF, folder or id. [default: as its config says]"
        ),
    ] = None,
    output: Annotated[
        str | None,
        Option(
            "-o",
            "--outfile",
            "--output",
            metavar="PATH",
            help="The file or folder to write. [default: NAME-TYPE.gguf]",
        ),
    ] = None,
    outtype: Annotated[
        str | None, Option(metavar="|".join(OUTPUT_TYPES), help="The type of the weights. [default: q8_0]")
    ] = None,
    taps: Annotated[
        str | None,
        Option(metavar="A,B,C", help="Override the target layers whose inputs feed the drafter."),
    ] = None,
    rope_base: Annotated[float | None, Option(help="Override the drafter's RoPE base.")] = None,
    norm_before_residual: Annotated[
        bool | None,
        Option(
            help="Override whether the drafter's residual is taken after its hidden-state norm.",
            show_default=False,
        ),
    ] = None,
    norm_output: Annotated[
        bool | None,
        Option(
            help="Override whether the drafter's hidden state is normed before it feeds the next depth.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Convert a drafter (EAGLE-3, DFlash, DSpark, Gemma 4's assistant, ...) or a target to GGUF.

    With --taps, --rope-base or a norm flag, SOURCE may be a drafter's GGUF, to copy with that change.
    """
    overrides = Overrides(_parse_taps(taps), rope_base, norm_before_residual, norm_output)
    converted = conversion.convert(source, target, output, outtype, overrides)
    print(f"Wrote {converted.output} ({converted.output.stat().st_size / 1e6:.1f} MB). Run it with:\n")
    for command in _suggested_commands(converted):
        print(f"  {shlex.join(command)}")


def _parse_taps(text: str | None) -> list[int] | None:
    """Parses --taps. A part that is not a number becomes -1, which `Overrides` then refuses."""
    if text is None:
        return None
    parts = text.strip("[]() ").replace(",", " ").split()
    return [int(part) if part.isdecimal() and len(part) < 9 else -1 for part in parts]


def _llama_server_model(target: Gguf) -> list[str]:
    """Returns the flags that give llama-server a GGUF. llama-server cannot be told a revision on the hub."""
    if target.repository is None:
        return ["-m", target.argument]
    if target.repository.revision:
        return ["-m", "TARGET.gguf"]
    if target.argument.partition(":")[0] == target.repository.id:
        return ["-hf", target.argument]
    return ["-hf", target.repository.id, "--hf-file", target.file]


def _suggested_commands(converted: conversion.Converted) -> list[list[str]]:
    """Returns the commands that run the new file, including llama-server's if that can run it."""
    output, target = os.fspath(converted.output), converted.target
    prompt = "Why is the sky blue?"
    header = read_header(converted.output)
    if target is None and header.architecture in DRAFTER_FORMATS:
        return [["eagle3-gguf", "generate", "-m", "TARGET.gguf", "-md", output, prompt]]
    if target is None:
        return [["eagle3-gguf", "generate", "-m", output, prompt], ["llama-server", "-m", output]]
    needs_gguf = not isinstance(target, Gguf) and not is_convertible(target)
    generating = [
        "eagle3-gguf",
        "generate",
        "-m",
        "TARGET.gguf" if needs_gguf else target.argument,
        "-md",
        output,
        prompt,
    ]
    spec_type = DRAFTER_FORMATS[header.architecture].spec_type(header, architecture_of(target))
    if spec_type is None:
        return [generating]
    drafting = ["-md", output, "--spec-type", spec_type]
    if isinstance(target, Gguf):
        return [generating, ["llama-server", *_llama_server_model(target), *drafting]]
    if needs_gguf:
        return [generating, ["llama-server", "-m", "TARGET.gguf", *drafting]]
    # llama-server reads only GGUF.
    target_file = default_file_name(target)
    converting = ["eagle3-gguf", "convert", target.argument, "-o", target_file]
    return [generating, converting, ["llama-server", "-m", target_file, *drafting]]
