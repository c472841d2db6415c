"""Chooses between our graph and llama.cpp's for a drafter, and loads it for that one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.config.limits import LLAMA_CPP_GRAPH, OWN_GRAPH
from eagle3_gguf.graph.settings import LayerSettings, UnsupportedFileError
from eagle3_gguf.llama import preflight
from eagle3_gguf.llama.load_rules import LoadRules

if TYPE_CHECKING:  # These load llama.cpp.
    from eagle3_gguf.graph.model import GraphModel
    from eagle3_gguf.llama.devices import Placement
    from eagle3_gguf.llama.model import LlamaModel


@dataclass(frozen=True)
class GraphChoice:
    """The `ModelLoader` of a kind of drafter that both graphs can run."""

    rules: LoadRules  # for llama.cpp's graph
    # Refuses a file that no graph could run.
    check: Callable[[GgufHeader, Path], None]
    # Returns why a file needs our graph, or None if it does not.
    needs_ours: Callable[[GgufHeader], str | None]
    # Returns the settings for our graph, or raises `UnsupportedFileError`.
    settings: Callable[[GgufHeader], LayerSettings]
    # Whether ours has been measured to be the faster one on our CPU kernels.
    is_faster_on_a_cpu: bool

    def __call__(
        self, path: Path, gpu_layers: int, *, header: GgufHeader, placement: "Placement | None",
        stock_kernels: bool, dry: bool,
    ) -> "GraphModel | LlamaModel":  # fmt: skip
        from eagle3_gguf.graph.model import GraphModel
        from eagle3_gguf.kernels.selection import fastest_kernels
        from eagle3_gguf.llama.devices import Placement
        from eagle3_gguf.llama.model import LlamaModel

        placement = placement or Placement()
        on_our_kernels = not (stock_kernels or placement.devices_for(gpu_layers)) and bool(fastest_kernels())
        settings = self._choose(path, header, placement.draft_graph, on_our_kernels=on_our_kernels)
        if settings is None:
            return LlamaModel(
                path, gpu_layers, header=header, placement=placement, stock_kernels=stock_kernels, dry=dry,
                rules=self.rules,
            )  # fmt: skip
        return GraphModel(
            path, gpu_layers, header=header, settings=settings, placement=placement,
            stock_kernels=stock_kernels, dry=dry,
        )  # fmt: skip

    def _choose(
        self, path: Path, header: GgufHeader, asked: str | None, *, on_our_kernels: bool
    ) -> LayerSettings | None:
        """Returns the settings for our graph, or None for llama.cpp's."""
        preflight.check_model(header)
        need = self.needs_ours(header)
        if need and asked == LLAMA_CPP_GRAPH:
            raise Eagle3Error(f"The graph of {header.name} must be {need}. Drop --draft-graph {asked}.")
        if not (need or asked == OWN_GRAPH or (asked is None and on_our_kernels and self.is_faster_on_a_cpu)):
            return None
        self.check(header, path)
        try:
            return self.settings(header)
        except UnsupportedFileError as problem:
            preflight.require(not need, header, str(problem))
            if asked:
                raise Eagle3Error(
                    f"Our own graph cannot run {header.name}, because {problem}. Drop --draft-graph {asked}."
                ) from problem
        return None
