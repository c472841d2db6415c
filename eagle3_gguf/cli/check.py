"""Defines the `eagle3-gguf check` command."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import eagle3_gguf
from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS, EDIT_PROMPTS
from eagle3_gguf.cli import options
from eagle3_gguf.cli.flag_groups import with_flag_groups
from eagle3_gguf.models.defaults import target_argument
from eagle3_gguf.text.prompt_files import read_prompts

_EXIT_FOUND_FAULT = 3


@dataclass(frozen=True, kw_only=True)
class _CheckEngineOptions(options.EngineOptions):
    """The engine's flags, with the two that differ for `check`."""

    # The default is small because checking allocates three KV caches.
    ctx_size: Annotated[
        int, Option(*options.CTX_SIZE_FLAG, help="The context size, for a prompt and its answer together.")
    ] = 2048
    # This flag is taken only so that it can be refused with a reason.
    no_draft: Annotated[bool, Option("--no-draft", hidden=True)] = False


@with_flag_groups
def check(
    *,
    engine_options: _CheckEngineOptions,
    prompts: Annotated[
        Path | None, Option(help="JSON Lines, or text with one prompt a line. [default: 26 bundled prompts]")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Test a drafter on its target: acceptance, speed-up, and faults. Exits with 3 if it finds one."""
    # These modules load llama.cpp, which other commands must run without.
    from eagle3_gguf.check import against_default, report, run

    if engine_options.no_draft:
        raise Eagle3Error("--no-draft leaves nothing to check. Drop it.")
    cases = read_prompts(prompts) if prompts else read_prompts(BUNDLED_PROMPTS) + read_prompts(EDIT_PROMPTS)
    with eagle3_gguf.Engine(**asdict(engine_options)) as engine:
        findings = run.evaluate_pair(engine, cases, draft_fp8_cache=engine_options.draft_fp8_cache)
    model, draft = engine_options.model, engine_options.draft
    comparison = against_default.time_against_default(asdict(engine_options), cases)
    names = draft or str(engine.draft_path), str(target_argument(model, draft))
    described = report.as_json(findings, *names, comparison)
    print(json.dumps(described) if as_json else report.format_report(described))
    raise Exit(0 if findings.verdict == "sound" else _EXIT_FOUND_FAULT)
