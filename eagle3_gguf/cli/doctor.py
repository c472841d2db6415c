"""Defines the `eagle3-gguf doctor` command."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from eagle3_gguf.cli import options
from eagle3_gguf.cli.flag_groups import with_flag_groups
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.config.limits import AUTO_PARALLEL, MAX_PARALLEL


@with_flag_groups
def doctor(
    *,
    model: Annotated[
        str | None,
        Option(
            *options.MODEL_FLAG,
            metavar="MODEL",
            help="Also show the memory that this target would take. -hf is the same.",
        ),
    ] = None,
    draft: options.Draft = None,
    ctx_size: options.ContextSize = None,
    no_draft: options.NoDraft = False,
    parallel: Annotated[
        int | None,
        Option(
            *options.PARALLEL_FLAG,
            min=AUTO_PARALLEL,
            max=MAX_PARALLEL,
            help="Count the memory for this many of serve's slots. serve's default is -1.",
        ),
    ] = None,
    as_json: options.AsJson = False,
    devices: options.DeviceOptions,
) -> None:
    """Show llama.cpp's build and devices, the kernels and the download caches."""
    flags = DeviceFlags.parse(**asdict(devices))
    # These modules load llama.cpp, which other commands must run without.
    from eagle3_gguf.doctor import findings, report

    found = findings.examine(
        flags, model, draft, ctx_size=ctx_size, no_draft=no_draft, parallel=parallel or None
    )
    print(json.dumps(found) if as_json else report.format_findings(found))
