"""This module runs a whole benchmark, from the engine's arguments to the report."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import eagle3_gguf
from eagle3_convert.block.facts import BlockFacts
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import read_header
from eagle3_gguf.bench.contenders import (
    Flags,
    ask_engine,
    make_contenders,
    run_contenders,
    start_peer_contender,
    tokenize_cases,
)
from eagle3_gguf.bench.peak_memory import measure_peaks
from eagle3_gguf.bench.report import summarise
from eagle3_gguf.bench.tuning import REJECTION_SAMPLING, draft_settings, tune
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models.defaults import NO_DRAFTER
from eagle3_gguf.text.prompt_files import PromptCase

if TYPE_CHECKING:
    from eagle3_gguf.engine import Engine


def _ablations(ours: "Engine", arguments: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns, for each feature that is in use, the arguments that switch it off."""
    no_drafter = {"draft": NO_DRAFTER, "chain": None, "no_lookup": not ours.lookup, "draft_fp8_cache": False}
    parts: list[tuple[str, object, dict[str, Any]]] = [
        ("kernels", ours.kernels != "stock", {"stock_kernels": True, "draft_graph": ours.draft_graph}),
        ("drafter", ours.draft_path, no_drafter),
        ("tree", ours.draft_path and not (ours.chain or arguments.get("no_tree")), {"no_tree": True}),
        ("lookup", ours.lookup, {"no_lookup": True}),
    ]
    return {f"without_{part}": changes for part, in_use, changes in parts if in_use}


def _pinned_arguments(ours: "Engine") -> dict[str, Any]:
    """Returns arguments that give later engines the placement of `ours`, although less memory is free."""
    arguments = {"model": ours.model_path, "draft": ours.draft_path or NO_DRAFTER, "ctx_size": ours.ctx_size}
    if not (layout := ours.layout).placement.devices:
        return arguments
    layers = {"n_gpu_layers": layout.gpu_layers, "n_gpu_layers_draft": layout.draft_gpu_layers}
    return (
        arguments | layers | {"n_cpu_moe": layout.cpu_expert_layers, "tensor_split": layout.placement.split}
    )


def _peer_drafts(ours: "Engine", draft_model: Path | None) -> list[Flags]:
    """Returns the drafting settings that the peer's tuning should try."""
    drafts = draft_settings("--spec-type", "draft-simple", "-md", str(draft_model)) if draft_model else []
    if ours.draft_path and (draft_type := ours.peer_draft_type):
        # llama-server cuts DSpark's drafts by its confidence head, and won't start if there is none.
        is_dspark = draft_type == "draft-dspark"
        thresholds = not is_dspark or BlockFacts.read(read_header(ours.draft_path)).has_confidence_head
        drafts += draft_settings("--spec-type", draft_type, thresholds=thresholds)
    return drafts


def run_benchmark(
    arguments: dict[str, Any], cases: list[PromptCase], max_tokens: int, sampling: Sampling,
    server: str | None, *, tune_peer: bool, ablate: bool, peer_draft: str | None = None, memory: bool = False,
) -> dict[str, Any]:  # fmt: skip
    """Runs the benchmark and returns its report.

    `arguments` are those of `Engine`, and `server` is the path of llama-server, if it takes part. The peer's
    tuning also tries `peer_draft` as its draft model.
    """
    draft_model = (
        None if peer_draft is None else ModelSources.locate(peer_draft, None, no_draft=True).target_file()
    )
    with ExitStack() as stack:
        ours = stack.enter_context(eagle3_gguf.Engine(**arguments))
        prompts = tokenize_cases(ours, cases, max_tokens)

        arguments = arguments | _pinned_arguments(ours)

        def variant(changes: dict[str, Any]) -> "Engine":
            engine = stack.enter_context(eagle3_gguf.Engine(**arguments | changes))
            if engine.layout.placement.stays_mapped != ours.layout.placement.stays_mapped:
                raise Eagle3Error(
                    "Each contender holds its own copy of the model, and the memory is too small for that. "
                    "Use a smaller quantisation or a lower -c."
                )
            return engine

        peaks = measure_peaks(ours, arguments, prompts, max_tokens, server) if memory else None

        tuned = None
        if server and tune_peer:  # Tuning comes first, while the other contenders take no memory.
            start = partial(start_peer_contender, server, ours, sampling)
            drafts = _peer_drafts(ours, draft_model)
            if sampling.temperature:
                drafts += [(*flags, *REJECTION_SAMPLING) for flags in drafts]
            tuned = tune(
                start,
                prompts,
                max_tokens,
                has_drafter=bool(drafts),
                drafts=drafts,
                needs_flash_attention=ours.device_flags.needs_flash_attention,
            )
        contenders = make_contenders(ours, variant({"no_draft": True}), server, stack, sampling)
        if server and tuned is not None:
            contenders["peer_tuned"] = start_peer_contender(server, ours, sampling, tuned, stack)
        for name, changes in _ablations(ours, arguments).items() if ablate else ():
            contenders[name] = partial(ask_engine, variant(changes), sampling)
        report = summarise(
            ours, run_contenders(ours, contenders, cases, max_tokens), max_tokens, sampling, tuned
        )
        return report | ({"memory": peaks} if peaks else {})
