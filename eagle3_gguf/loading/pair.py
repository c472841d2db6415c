"""Loads the weights of a target and of its drafter."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from eagle3_convert.readers.gguf_header import GgufHeader, read_header
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.config.limits import LLAMA_CPP_GRAPH, OWN_GRAPH
from eagle3_gguf.drafters.protocol import DraftModel
from eagle3_gguf.drafters.registry import drafts_for_itself, kind_of, kind_of_file
from eagle3_gguf.graph.model import GraphModel
from eagle3_gguf.llama.devices import Placement
from eagle3_gguf.llama.model import ALL_LAYERS, LlamaModel
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.loading.sources import ModelSources


@dataclass(frozen=True)
class ModelFiles:
    """The GGUF files of a target and of its drafter."""

    target: Path
    drafter: Path | None

    @classmethod
    def of(cls, models: ModelSources) -> "ModelFiles":
        return cls(models.target_file(), models.drafter_file())

    @cached_property
    def headers(self) -> dict[Path, GgufHeader]:
        """The header of each file. It is read once for all loads, since a vocabulary is large."""
        headers = {path: read_header(path) for path in dict.fromkeys((self.target, self.drafter)) if path}
        targets, drafters = headers[self.target].metadata, headers[self.drafter or self.target].metadata
        # A drafter repeats its target's vocabulary, and one copy will do.
        drafters.update({key: entry for key, entry in targets.items() if drafters.get(key) == entry})
        return headers


@dataclass(frozen=True)
class ModelPair:
    """A loaded target and its drafter."""

    target: LlamaModel
    drafter: DraftModel | None
    small_cache: bool = False  # whether the target's sliding-window layers cache only their window

    @property
    def taps(self) -> list[int]:
        """The layers of the target whose hidden states the drafter reads."""
        return kind_of(self.drafter).taps(self.drafter.header) if self.drafter else []

    @property
    def draft_graph(self) -> str | None:
        """The value of --draft-graph that names the graph which runs the drafter."""
        if self.drafter is None:
            return None
        return OWN_GRAPH if isinstance(self.drafter, GraphModel) else LLAMA_CPP_GRAPH


def open_drafter(
    path: Path,
    gpu_layers: int = ALL_LAYERS,
    *,
    header: GgufHeader | None = None,
    placement: Placement | None = None,
    stock_kernels: bool = False,
    dry: bool = False,
) -> DraftModel:
    """Loads a drafter's file in the way that its kind asks for."""
    header = header or read_header(path)
    kind = kind_of_file(header)
    load = kind.load or partial(LlamaModel, rules=kind.load_rules)
    return load(path, gpu_layers, header=header, placement=placement, stock_kernels=stock_kernels, dry=dry)


def open_pair(
    files: ModelFiles,
    layout: DeviceLayout,
    stack: ExitStack,
    *,
    stock_kernels: bool = False,
    dry: bool = False,
) -> ModelPair:
    """Loads both models, which stay open until `stack` closes. A `dry` load allocates no weights.

    One file that is given as both is loaded once, and then it drafts with its MTP head if it has one.
    """
    is_one_file = files.drafter is not None and os.path.samefile(files.target, files.drafter)
    target = LlamaModel(
        files.target,
        layout.gpu_layers,
        header=files.headers[files.target],
        placement=layout.target_placement,
        stock_kernels=stock_kernels,
        with_head=is_one_file and drafts_for_itself(files.headers[files.target]),
        dry=dry,
    )
    stack.callback(target.close)
    if files.drafter is None:
        return ModelPair(target, None)
    drafter: DraftModel = target
    if not is_one_file:
        drafter = open_drafter(
            files.drafter,
            layout.draft_gpu_layers,
            header=files.headers[files.drafter],
            placement=layout.draft_placement,
            stock_kernels=stock_kernels,
            dry=dry,
        )
        stack.callback(drafter.close)
    kind_of(drafter).check(TargetFacts.from_header(target.header), drafter.header)
    return ModelPair(target, drafter)
