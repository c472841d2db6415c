"""Creates a llama.cpp context and runs batches on it. A call that would abort llama.cpp raises instead."""

import ctypes
from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.kernels.backend import ONLY_CACHES, SHARES_THREADS
from eagle3_gguf.kernels.cell_map import CellMap
from eagle3_gguf.llama import cache_types, footprint, stored_graphs
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.batch_memory import BatchMemory
from eagle3_gguf.llama.clock import Clock
from eagle3_gguf.llama.device_outputs import DeviceOutputs
from eagle3_gguf.llama.devices import HOST
from eagle3_gguf.llama.hidden_state_hook import HiddenStateHook
from eagle3_gguf.llama.kv_cache import MAX_LANES, KvCache
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.pass_logits import PassLogits
from eagle3_gguf.process.heap import release_free_memory
from eagle3_gguf.process.library import first_error, first_lines, lib, metal_failure
from eagle3_gguf.process.llama_log import logging_call, recording_log, take_error


class Context(KvCache, PassLogits):
    """Wraps a llama.cpp context. It is the base class of targets' contexts and of drafters'.

    A drafter's context names its target's as `other`, which llama.cpp calls `ctx_other`. The context of a dry
    model cannot run, and only works out its `footprint`. `catcher` is the hidden-state hook, `undo_depth` is
    llama.cpp's `n_rs_seq`, `small_cache` turns `swa_full` off, and `of_head` runs the model's MTP head.
    """

    # A pass copies this many of each row's likeliest tokens from a device, unless its batch asks for more.
    default_top_k = 0
    # A single layer writes its keys and values before its attention, so a pass with no outputs can end there.
    _has_one_layer = False

    def __init__(
        self, model: LlamaModel, *, cells: int, lanes: int, batch_size: int, outputs: int, threads: int,
        other: "Context | None" = None, flash_attention: bool | None = None,
        catcher: HiddenStateHook | None = None, undo_depth: int = 0, small_cache: bool = False,
        state_width: int = 0, of_head: bool = False, can_share: bool = True,
    ) -> None:  # fmt: skip
        if not 1 <= lanes <= min(MAX_LANES, batch_size):
            raise ValueError(f"{lanes} lanes: there can be 1 to {MAX_LANES}, and no more than the batch size")
        self.model, self.batch_size = model, batch_size
        self.max_outputs = min(max(outputs, lanes), batch_size)
        self.clock = other.clock if other else Clock()
        # llama.cpp's threads spin after their work, and would starve ours. So where it keeps part of the
        # work, they run our kernels too.
        self._shares_threads: bool = not model.runs_only_our_kernels or bool(other and other._shares_threads)

        params = _default_params(model, flash_attention, is_target=other is None)
        params.n_ctx = max(cells, batch_size)  # llama.cpp would shrink the batch to fit a smaller KV cache.
        params.n_batch = params.n_ubatch = batch_size
        params.n_outputs_max = self.max_outputs
        params.n_seq_max = lanes
        params.n_threads = params.n_threads_batch = threads
        params.ctx_other = other.pointer if other else None
        params.n_rs_seq = undo_depth
        params.swa_full = not small_cache
        if of_head:
            params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP
        if catcher:
            params.cb_eval = ctypes.cast(catcher.callback, lib.ggml_backend_sched_eval_callback)
            params.cb_eval_user_data = catcher.address

        # A drafter may borrow tensors that are on its target's devices.
        self._devices = (*model.devices, *(other.model.devices if other else ()))
        self._is_on_metal = any(device.is_metal for device in self._devices)
        self._device_outputs = DeviceOutputs.of(self._devices, model.vocabulary_size, model.width)
        with logging_call(), recording_log() as log, model.running():
            if not (pointer := lib.llama_init_from_model(model.pointer, params)):
                raise _creation_error(model, cells)
            owners = [model, other] if other else [model]
            super().__init__(pointer, partial(_free, self._device_outputs), owners)

        can_roll_back = model.can_roll_back or of_head  # An MTP head has attention alone.
        # A small sliding-window cache recycles only the cells that one lane holds alone.
        can_share = can_share and can_roll_back and not small_cache
        self._set_up_kv_cache(lanes, can_roll_back=can_roll_back, can_share=can_share)
        self.footprint = self._estimate_footprint(log) if model.dry else Counter()
        self._batch_memory = BatchMemory(batch_size, lanes, state_width)
        self._cell_map = CellMap(lib.llama_n_ctx(pointer), lanes)
        self._output_flags = []
        self._peak_outputs = 0

    def _estimate_footprint(self, log: list[str]) -> footprint.Footprint:
        """Returns what llama.cpp logged that it would allocate, plus what it does not log."""
        logged = footprint.of_context(log, {device.buffer_name: device.name for device in self._devices})
        rows = self._written_output_rows()
        if self._has_one_layer:  # Its compute buffer is mostly logits.
            logged[HOST, footprint.COMPUTE] = logged[HOST, footprint.COMPUTE] * rows // self.max_outputs
        cells = lib.llama_n_ctx(self.pointer)
        return logged + footprint.of_bookkeeping(cells, rows * self.model.vocabulary_size)

    def _written_output_rows(self) -> int:
        """Returns how many rows of logits are ever written. The others take no memory."""
        return self.max_outputs

    def _decode(self, batch: Batch, states: Rows | None) -> None:
        outputs = sum(batch.outputs)
        if not 0 < len(batch) <= self.batch_size or outputs > self.max_outputs:
            raise ValueError(
                f"a batch holds 1 to {self.batch_size} tokens, at most {self.max_outputs} with outputs"
            )
        if min(batch.tokens) < 0 or max(batch.tokens) >= self.model.vocabulary_size:
            raise ValueError("a token is outside the vocabulary")
        self._check_lanes(*batch.lanes)
        self._output_flags = []
        only_caches = self._has_one_layer and not batch.outputs[0]
        cell_map = self._cell_map.for_pass(batch.shares) if batch.shares else None
        native = self._batch_memory.fill(batch, states)
        if self._device_outputs is None:
            self._run(lib.llama_decode, native, only_caches, cell_map)
        else:
            # Logits can stay on the device only if the pass is one graph with its rows in the batch's order.
            is_one_graph = all(batch.outputs) and (
                self.model.can_roll_back or len(set(map(tuple, batch.lanes))) == 1
            )
            self._device_outputs.forget()
            with self._device_outputs.holding(len(batch)) if is_one_graph else nullcontext():
                self._run(lib.llama_decode, native, only_caches, cell_map)
            self.clock.call(self._device_outputs.collect, max(batch.top_k, self.default_top_k))
            self._check_metal()
        self._output_flags = list(batch.outputs)
        if outputs > self._peak_outputs:  # llama.cpp has outgrown a buffer, which the heap would keep.
            self._peak_outputs = outputs
            release_free_memory()

    def _run(self, function: Any, batch: Any, only_caches: bool = False, cell_map: int | None = None) -> None:
        """Calls `llama_decode` or `llama_encode`, with our kernels switched on if the model uses them."""
        first_lines.clear()
        if kernels := self.model.kernels:
            status = self.clock.call(
                kernels.backend.run,
                kernels.table,
                ONLY_CACHES * only_caches | SHARES_THREADS * self._shares_threads,
                cell_map,
                function,
                self.pointer,
                ctypes.addressof(batch),
            )
        else:
            status = self.clock.call(function, self.pointer, batch)
        if status == 1:
            raise Eagle3Error(f"The KV cache of {self.model.header.name} is full. Raise -c.")
        if status != 0:
            raise self._pass_error(first_error() or f"status {status}")
        self._check_metal()

    def _check_metal(self) -> None:
        """Waits for Metal's work, and raises an error if it failed.

        Metal looks at a graph's command buffers only when it is waited for, and the next graph releases them
        unchecked. It reports a failure only in the log, and leaves the outputs as they were.
        """
        if self._is_on_metal:
            self.wait()
            if cause := metal_failure():
                raise self._pass_error(cause)

    def _pass_error(self, cause: str) -> Eagle3Error:
        return Eagle3Error(
            f"llama.cpp failed to run {self.model.header.name} ({cause}). "
            "If memory ran out, lower -c or -ngl."
        )

    @property
    def graphs_reused(self) -> int:
        """The number of passes so far for which llama.cpp did not have to build a graph."""
        return int(lib.llama_perf_context(self.pointer).n_reused)

    def wait(self) -> None:
        """Blocks until the last pass is over. On a GPU, `decode` only starts it."""
        self.clock.call(lib.llama_synchronize, self.pointer)


def _default_params(model: LlamaModel, flash_attention: bool | None, *, is_target: bool) -> Any:
    """Returns the context parameters that follow from the model and its placement."""
    params = lib.llama_context_default_params()
    params.kv_unified = True  # This lets lanes share cells.
    params.embeddings = False
    if is_target:
        params.type_k, params.type_v = cache_types.for_model(model)
    flash_attention = model.placement.flash_attention if flash_attention is None else flash_attention
    if flash_attention is not None:
        params.flash_attn_type = int(flash_attention)
    elif model.kernels and HOST in model.layer_devices:
        # On auto, llama.cpp would turn flash attention off, because our backend is not the CPU's device.
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
    return params


def _creation_error(model: LlamaModel, cells: int) -> Eagle3Error:
    cause = take_error()
    is_about_types = any(word in cause for word in ("cache type", "FP8", "V cache"))
    return Eagle3Error(
        f"llama.cpp cannot make a context of {cells} tokens for {model.header.name}: {cause}. "
        + ("Change -ctk, -ctv or -fa." if is_about_types else "Lower -c or -ngl.")
    )


def _free(device_outputs: DeviceOutputs | None, pointer: Any) -> None:
    if device_outputs:
        device_outputs.close()
    lib.llama_free(pointer)
    stored_graphs.forget()
