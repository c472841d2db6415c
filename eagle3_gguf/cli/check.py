"""`eagle3-gguf check`"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import eagle3_gguf
from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS, EDIT_PROMPTS
from eagle3_gguf.cli import options
from eagle3_gguf.cli.device_flags import with_device_flags
from eagle3_gguf.models.defaults import target_argument
from eagle3_gguf.text.prompt_files import read_prompts

_CONTEXT = 2048  # it makes three caches
_FOUND_FAULT = 3


@with_device_flags
def check(
    model: options.Model = None,
    draft: options.Draft = None,
    prompts: Annotated[Path | None, Option(help="As for bench. [default: 26 bundled prompts]")] = None,
    ctx_size: Annotated[int, Option("-c", "--ctx-size", help="Room for a prompt and its answer.")] = _CONTEXT,
    threads: options.Threads = None,
    n_gpu_layers: options.GpuLayers = None,
    no_draft: Annotated[bool, Option("--no-draft", hidden=True)] = False,
    chain: options.Chain = None,
    no_lookup: options.NoLookup = False,
    no_tree: options.NoTree = False,
    draft_window: options.DraftWindow = None,
    stock_kernels: options.StockKernels = False,
    chat_template_file: options.TemplateFile = None,
    as_json: options.Json = False,
    **devices: Any,
) -> None:
    """Test a drafter on its target: acceptance, speed-up, and faults. Exits with 3 if it finds one."""
    from eagle3_gguf.check import (
        report,
        run,  # they load llama.cpp
    )

    if no_draft:
        raise Eagle3Error("--no-draft leaves nothing to check. Drop it.")
    cases = read_prompts(prompts) if prompts else read_prompts(BUNDLED_PROMPTS) + read_prompts(EDIT_PROMPTS)
    with eagle3_gguf.Engine(**options.engine_arguments(locals())) as engine:
        findings = run.evaluate_pair(engine, cases)
    described = report.as_json(findings, draft or str(engine.draft_path), str(target_argument(model, draft)))
    print(json.dumps(described) if as_json else report.format_report(described))
    raise Exit(0 if findings.verdict == "sound" else _FOUND_FAULT)
