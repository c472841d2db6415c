"""`eagle3-gguf convert`"""

import os
import shlex
from typing import Annotated

from typer import Argument, Option

from eagle3_convert.sources import Gguf
from eagle3_convert.writer import OUTPUT_TYPES
from eagle3_gguf import models


def convert(
    source: Annotated[str, Argument(help="A checkpoint folder or Hugging Face id.", show_default=False)],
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
) -> None:
    """Convert an EAGLE-3 drafter, or a Llama or Qwen3 target, to GGUF."""
    converted = models.convert(source, target, output, outtype)
    print(f"Wrote {converted.output} ({converted.output.stat().st_size / 1e6:.1f} MB). Run it with:\n")
    for command in _commands(converted):
        print(f"  {shlex.join(command)}")


def _commands(converted: models.Converted) -> list[list[str]]:
    output, target = os.fspath(converted.output), converted.target
    prompt = "Why is the sky blue?"
    if target is None:
        return [["eagle3-gguf", "generate", "-m", output, prompt], ["llama-server", "-m", output]]
    ours = ["eagle3-gguf", "generate", "-m", target.argument, "-md", output, prompt]
    drafting = ["-md", output, "--spec-type", "draft-eagle3"]
    if isinstance(target, Gguf):
        return [ours, ["llama-server", "-hf" if target.repository else "-m", target.argument, *drafting]]
    # llama-server reads only GGUF.
    target_file = models.default_file_name(target)
    conversion = ["eagle3-gguf", "convert", target.argument, "-o", target_file]
    return [ours, conversion, ["llama-server", "-m", target_file, *drafting]]
