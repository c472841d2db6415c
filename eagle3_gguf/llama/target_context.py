"""The contexts of a target, with its taps, and of an EAGLE-3 drafter."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from eagle3_convert.targets.facts import TAPPED_ARCHITECTURES, no_taps_error
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.context import Context, floats_at, giving_address
from eagle3_gguf.llama.devices import HOST
from eagle3_gguf.llama.draft_context import states_at
from eagle3_gguf.llama.footprint import DRAFTER
from eagle3_gguf.llama.hidden_state_hook import HiddenStateHook
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process.library import lib
from eagle3_gguf.process.llama_log import logging_call

FINAL_STATE = 1 << 16  # as the only tap, and past any layer: what the model hands its MTP head

_tap_at = giving_address(lib.llama_get_embeddings_layer_inp)


def taps_needing_hook(model: LlamaModel, taps: Sequence[int]) -> list[int]:
    """Those that its graph does not offer. Asking for one of them would abort the process."""
    has_taps = model.header.architecture in TAPPED_ARCHITECTURES
    # Its layers' outputs are several streams, and only its own taps give their mean.
    offered = range(model.layers + (model.header.architecture == "deepseek4")) if has_taps else ()
    return [tap for tap in taps if tap != FINAL_STATE and tap not in offered]


class TargetContext(Context):
    """A tap is a layer's input, or for the number of layers, the last one's output."""

    def __init__(
        self, model: LlamaModel, *, cells: int, lanes: int = 1, batch_size: int = 512, outputs: int = 1,
        threads: int = 1, taps: Sequence[int] = (), flash_attention: bool | None = None, undo_depth: int = 0,
        small_cache: bool = False,
    ) -> None:  # fmt: skip
        model.require_text_generation("-m")
        gives_final_state = list(taps) == [FINAL_STATE]
        if not (gives_final_state or all(0 <= tap <= model.layers for tap in taps)):
            raise ValueError(f"taps run from 0 to {model.layers}")
        self.taps, caught = tuple(taps), taps_needing_hook(model, taps)
        self._catcher = HiddenStateHook(caught, batch_size, model.width) if caught else None
        # The last layer runs only for the rows that want logits.
        self._wants_all_rows = model.layers in caught
        super().__init__(
            model,
            cells=cells,
            lanes=lanes,
            batch_size=batch_size,
            outputs=batch_size if self._wants_all_rows else outputs,
            threads=threads,
            flash_attention=flash_attention,
            catcher=self._catcher,
            undo_depth=undo_depth,
            small_cache=small_cache,
        )
        if model.dry:
            self._add_taps_to_footprint()
            return
        if gives_final_state:
            lib.llama_set_embeddings_nextn(self.pointer, True, False)
        for tap in set(taps) - {*caught, FINAL_STATE}:
            lib.llama_set_embeddings_layer_inp(self.pointer, tap, True)
        with logging_call():  # the first pass sizes the buffers and pages the weights in
            started = time.perf_counter()
            self.decode(Batch([0], [0], [[0]], [True]))
            self.wait()
            self.first_pass_seconds = time.perf_counter() - started
            self._try_ranking()
            self.truncate(0, 0)
        self._decoded = []

    def _add_taps_to_footprint(self) -> None:
        """Each stays on its layer's device for the pass, and is copied by llama.cpp and again by us."""
        size, devices = 4 * self.batch_size * self.model.width, self.model.layer_devices
        for tap in self.taps:
            self.footprint[devices[min(tap, len(devices) - 1)], DRAFTER] += size
            self.footprint[HOST, DRAFTER] += 2 * size

    def decode(self, batch: Batch) -> None:
        if self._catcher is None:
            return self._decode(batch, None)
        self._catcher.start_pass()
        self._decode(replace(batch, outputs=[True] * len(batch)) if self._wants_all_rows else batch, None)
        if not self._catcher.has_caught(len(batch)):
            raise no_taps_error(self.model.header.name, self.model.header.architecture)

    def _tapped(self, tap: int, size: int) -> Rows:
        if tap == FINAL_STATE:
            return floats_at(states_at(self.pointer), size, self.model.final_width)
        if self._catcher and tap in self._catcher:
            return self._catcher.rows(tap, size)
        return floats_at(_tap_at(self.pointer, tap), size, self.model.width)

    def features(self, rows: Sequence[int]) -> Rows:
        """The taps side by side, for some rows of the last pass."""
        size = len(self._decoded)
        if not size or not self.taps:
            raise ValueError("features need taps and a finished pass")
        features = np.concatenate([self._tapped(tap, size) for tap in self.taps], axis=1)
        return features if list(rows) == list(range(size)) else features.take(rows, axis=0)
