"""`eagle3-gguf doctor`"""

import json
from typing import Annotated, Any

from typer import Option

from eagle3_gguf.cli import options
from eagle3_gguf.cli.device_flags import with_device_flags
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.config.limits import AUTO_PARALLEL, MAX_PARALLEL


@with_device_flags
def doctor(
    model: Annotated[
        str | None,
        Option("-m", "--model", metavar="MODEL", help="Also add up the memory that it would take."),
    ] = None,
    draft: options.Draft = None,
    ctx_size: options.ContextSize = None,
    n_gpu_layers: options.GpuLayers = None,
    no_draft: options.NoDraft = False,
    parallel: Annotated[
        int | None,
        Option(
            "-np",
            "--parallel",
            min=AUTO_PARALLEL,
            max=MAX_PARALLEL,
            help="As serve would, whose default is -1.",
        ),
    ] = None,
    as_json: options.Json = False,
    **devices: Any,
) -> None:
    """Show the engine, its devices, the kernels and the caches."""
    flags = DeviceFlags.parse(n_gpu_layers=n_gpu_layers, **devices)
    from eagle3_gguf.doctor import findings, report  # they load llama.cpp

    found = findings.examine(
        flags, model, draft, ctx_size=ctx_size, no_draft=no_draft, parallel=parallel or None
    )
    print(json.dumps(found) if as_json else report.format_findings(found))
