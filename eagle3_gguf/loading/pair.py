"""Loads a target and its drafter."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from eagle3_convert.readers.gguf_header import GgufHeader, read_header
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.registry import drafts_for_itself, kind_of
from eagle3_gguf.llama.devices import Placement
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.loading.sources import ModelSources


@dataclass(frozen=True)
class ModelPair:
    target: LlamaModel
    drafter: LlamaModel | None
    small_cache: bool = False  # the target's layers with a sliding window keep only that

    @property
    def taps(self) -> list[int]:
        return kind_of(self.drafter).taps(self.drafter.header) if self.drafter else []


@dataclass(frozen=True)
class ModelFiles:
    target: Path
    drafter: Path | None

    @classmethod
    def of(cls, models: ModelSources) -> "ModelFiles":
        return cls(models.target_file(), models.drafter_file())

    @cached_property
    def headers(self) -> dict[Path, GgufHeader]:
        """Read once for all loads, since a vocabulary takes time and memory."""
        headers = {path: read_header(path) for path in dict.fromkeys((self.target, self.drafter)) if path}
        targets, drafters = headers[self.target].metadata, headers[self.drafter or self.target].metadata
        # A drafter repeats its target's vocabulary, and one copy will do.
        drafters.update({key: entry for key, entry in targets.items() if drafters.get(key) == entry})
        return headers


def open_pair(
    files: ModelFiles,
    layout: DeviceLayout,
    stack: ExitStack,
    *,
    stock_kernels: bool = False,
    dry: bool = False,
) -> ModelPair:
    """One file given as both is loaded once, and then it drafts with its MTP head if it has one."""
    is_shared = files.drafter is not None and os.path.samefile(files.target, files.drafter)
    with_head = is_shared and drafts_for_itself(files.headers[files.target])

    def load(path: Path, layers: int, placement: Placement, *, with_head: bool = False) -> LlamaModel:
        options = {"stock_kernels": stock_kernels, "with_head": with_head, "dry": dry}
        return stack.enter_context(
            LlamaModel(path, layers, placement=placement, header=files.headers[path], **options)
        )

    target = load(files.target, layout.gpu_layers, layout.whole_placement, with_head=with_head)
    if files.drafter is None:
        return ModelPair(target, None)
    drafter = target if is_shared else load(files.drafter, layout.draft_gpu_layers, layout.draft_placement)
    kind_of(drafter).check(TargetFacts.from_header(target.header), drafter.header)
    return ModelPair(target, drafter)
