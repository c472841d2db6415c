"""The context of a target model, which also hands out the hidden states that a drafter reads."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from eagle3_convert.targets.facts import TAPPED_ARCHITECTURES, no_taps_error
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.context import Context
from eagle3_gguf.llama.devices import HOST
from eagle3_gguf.llama.footprint import DRAFTER, Footprint
from eagle3_gguf.llama.hidden_state_hook import HiddenStateHook
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.output_arrays import floats_at, layer_input_at, states_at
from eagle3_gguf.llama.taps import FINAL_STATE
from eagle3_gguf.process.library import lib
from eagle3_gguf.process.llama_log import logging_call


def taps_needing_hook(model: LlamaModel, taps: Sequence[int]) -> list[int]:
    """Returns the taps that the model's graph does not offer. Asking llama.cpp for one would abort it."""
    has_taps = model.header.architecture in TAPPED_ARCHITECTURES
    # A DeepSeek-V4 layer's output is several streams, and only the graph's own taps give their mean.
    offered = range(model.layers + (model.header.architecture == "deepseek4")) if has_taps else ()
    return [tap for tap in taps if tap != FINAL_STATE and tap not in offered]


class TargetContext(Context):
    """A target's context, which keeps the hidden states at `taps` from each pass.

    With `all_logits`, every token of a batch gets logits, whatever its output flag says.
    """

    def __init__(
        self, model: LlamaModel, *, cells: int, lanes: int = 1, batch_size: int = 512, outputs: int = 1,
        threads: int = 1, taps: Sequence[int] = (), flash_attention: bool | None = None, undo_depth: int = 0,
        small_cache: bool = False, all_logits: bool = False,
    ) -> None:  # fmt: skip
        model.require_text_generation("-m")
        gives_final_state = list(taps) == [FINAL_STATE]
        if not (gives_final_state or all(0 <= tap <= model.layers for tap in taps)):
            raise ValueError(f"taps run from 0 to {model.layers}")
        self.taps, hooked = tuple(taps), taps_needing_hook(model, taps)
        self._hook = HiddenStateHook(hooked, batch_size, model.width) if hooked else None
        # The last layer runs only for the rows that want logits, so a hook on its output needs them all.
        self._all_logits = all_logits or model.layers in hooked
        super().__init__(
            model,
            cells=cells,
            lanes=lanes,
            batch_size=batch_size,
            outputs=batch_size if self._all_logits else outputs,
            threads=threads,
            flash_attention=flash_attention,
            catcher=self._hook,
            undo_depth=undo_depth,
            small_cache=small_cache,
        )
        if model.dry:
            return
        if gives_final_state:
            lib.llama_set_embeddings_nextn(self.pointer, True, False)
        for tap in set(taps) - {*hooked, FINAL_STATE}:
            lib.llama_set_embeddings_layer_inp(self.pointer, tap, True)
        with logging_call():  # The first pass sizes the buffers and pages the weights in.
            started = time.perf_counter()
            self.decode(Batch([0], [0], [[0]], [True]))
            self.wait()
            self.first_pass_seconds = time.perf_counter() - started
            self._test_device_top_k()
            self.truncate(0, 0)
        self._output_flags = []

    def _estimate_footprint(self, log: list[str]) -> Footprint:
        """Adds the taps. Each stays on its layer's device for a pass, and is copied twice on the host."""
        footprint = super()._estimate_footprint(log)
        size, devices = 4 * self.batch_size * self.model.width, self.model.layer_devices
        for tap in self.taps:
            footprint[devices[min(tap, len(devices) - 1)], DRAFTER] += size
            footprint[HOST, DRAFTER] += 2 * size
        return footprint

    def decode(self, batch: Batch) -> None:
        """Runs one pass."""
        if self._hook:
            self._hook.start_pass()
        self._decode(replace(batch, outputs=[True] * len(batch)) if self._all_logits else batch, None)
        if self._hook and not self._hook.has_captured(len(batch)):
            raise no_taps_error(self.model.header.name, self.model.header.architecture)

    def _hidden_states(self, tap: int, size: int) -> Rows:
        if tap == FINAL_STATE:
            return floats_at(states_at(self.pointer), size, self.model.final_width)
        if self._hook and tap in self._hook:
            return self._hook.rows(tap, size)
        return floats_at(layer_input_at(self.pointer, tap), size, self.model.width)

    def features(self, rows: Sequence[int]) -> Rows:
        """Returns the hidden states at all taps, side by side, for some rows of the last pass."""
        size = len(self._output_flags)
        if not size or not self.taps:
            raise ValueError("features need taps and a finished pass")
        features = np.concatenate([self._hidden_states(tap, size) for tap in self.taps], axis=1)
        return features if list(rows) == list(range(size)) else features.take(rows, axis=0)
