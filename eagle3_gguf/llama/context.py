"""A model's cache and graphs. Whatever would abort llama.cpp or read stray memory raises here instead."""

import ctypes
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.kernels.cell_map import CellMap
from eagle3_gguf.llama import cache_types, footprint
from eagle3_gguf.llama.batch import Batch, BatchMemory, Rows
from eagle3_gguf.llama.device_outputs import MAX_TOP_K, DeviceOutputs, TopK
from eagle3_gguf.llama.devices import HOST
from eagle3_gguf.llama.handle import Handle
from eagle3_gguf.llama.hidden_state_hook import HiddenStateHook
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process import stored_graphs
from eagle3_gguf.process.heap import release_free_memory
from eagle3_gguf.process.library import lib
from eagle3_gguf.process.llama_log import logging_call, recording_log, take_error

MAX_LANES = 256
_STATE_ONLY = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_BYTES_FOR_A_CELL = 256  # of llama.cpp's bookkeeping, for a cell in a few lanes
_USUAL_DRAFT_ROWS = 16  # of a drafter's pass that want logits

logger = logging.getLogger(__name__)


def giving_address(function: Any) -> Any:
    return ctypes.cast(function, ctypes.CFUNCTYPE(ctypes.c_void_p, *function.argtypes))


_logits_at = giving_address(lib.llama_get_logits_ith)


@lru_cache(maxsize=1024)  # the same few recur, and making one costs more than using it
def floats_at(address: int | None, *shape: int) -> Rows:
    if not address:
        raise ValueError("llama.cpp has no such output")
    floats: Any = (ctypes.c_float * math.prod(shape)).from_address(address)
    return np.frombuffer(floats, np.float32).reshape(shape)


def _free(outputs: DeviceOutputs | None, pointer: Any) -> None:
    if outputs:
        outputs.close()
    lib.llama_free(pointer)
    stored_graphs.forget()


class Clock:
    """Adds up the time inside llama.cpp. A target and its drafter share one."""

    seconds = 0.0

    def call(self, function: Any, *arguments: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        self.seconds += time.perf_counter() - started
        return result


class Context(Handle):
    """What targets and drafters share. Outputs are copied out, because llama.cpp moves them between calls."""

    # Then its keys and values come before its attention, and a pass with no outputs needs nothing else.
    _has_one_layer = False

    def __init__(
        self, model: LlamaModel, *, cells: int, lanes: int, batch_size: int, outputs: int, threads: int,
        other: "Context | None" = None, flash_attention: bool | None = None,
        catcher: HiddenStateHook | None = None, undo_depth: int = 0, small_cache: bool = False,
        state_width: int = 0, of_head: bool = False,
    ) -> None:  # fmt: skip
        if not 1 <= lanes <= min(MAX_LANES, batch_size):
            raise ValueError(f"{lanes} lanes: there can be 1 to {MAX_LANES}, and no more than the batch size")
        self.model, self.lanes, self.batch_size = model, lanes, batch_size
        self.max_outputs = min(max(outputs, lanes), batch_size)
        params = lib.llama_context_default_params()
        params.n_ctx = max(cells, batch_size)  # llama.cpp would shrink the batch to fit a smaller cache
        params.n_batch = params.n_ubatch = batch_size
        params.n_outputs_max = self.max_outputs
        params.n_seq_max = lanes
        params.kv_unified = True  # lets lanes share a token
        params.n_threads = params.n_threads_batch = threads
        params.embeddings = False
        params.ctx_other = other.pointer if other else None
        params.n_rs_seq = undo_depth
        params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP if of_head else params.ctx_type
        params.swa_full = not small_cache
        if catcher:
            params.cb_eval = ctypes.cast(catcher.callback, lib.ggml_backend_sched_eval_callback)
            params.cb_eval_user_data = catcher.address
        flash_attention = model.placement.flash_attention if flash_attention is None else flash_attention
        if other is None:
            params.type_k, params.type_v = cache_types.for_model(model)
        if flash_attention is not None:
            params.flash_attn_type = int(flash_attention)
        elif model.kernels:
            # Left to decide, llama.cpp turns it off on seeing that another device computes it.
            params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._devices = (*model.devices, *(other.model.devices if other else ()))  # it may borrow tensors
        self._outputs = DeviceOutputs.of(self._devices, model.vocabulary_size, model.width)
        self.listed = 0  # of each row's likeliest tokens, how many a pass brings over from a device
        with logging_call(), recording_log() as log, model.running():
            pointer = lib.llama_init_from_model(model.pointer, params)
            if not pointer:
                cause = take_error()
                is_about_types = any(word in cause for word in ("cache type", "FP8", "V cache"))
                raise Eagle3Error(
                    f"llama.cpp cannot make a context of {cells} tokens for {model.header.name}: {cause}. "
                    + ("Change -ctk, -ctv or -fa." if is_about_types else "Lower -c or -ngl.")
                )
            super().__init__(pointer, partial(_free, self._outputs), [model, other] if other else [model])
        # Of a dry one. A drafter's is added to its target's.
        self.footprint: footprint.Footprint = other.footprint if other else Counter()
        if model.dry:
            self._add_footprint(log, is_drafter=other is not None)
        self.can_roll_back = model.can_roll_back or of_head  # an MTP head has attention alone
        # A small cache recycles only the cells that one lane holds alone.
        self.can_share = self.can_roll_back and not small_cache
        # Drafts that a recurrent state can take back without a saved copy. Only some architectures can.
        self.undo_depth: int = lib.llama_n_rs_seq(pointer)
        self.clock: Clock = other.clock if other else Clock()
        self._memory = BatchMemory(batch_size, lanes, state_width)
        self._cache = lib.llama_get_memory(pointer)
        self._ledger = CellMap(lib.llama_n_ctx(pointer), lanes)
        self._all_lanes = frozenset(range(lanes))
        self._decoded: list[bool] = []  # the output flags of the last pass
        self._most_outputs = 0

    def _add_footprint(self, log: list[str], *, is_drafter: bool) -> None:
        found = footprint.of_context(log, {device.buffer_name: device.name for device in self._devices})
        rows = self.max_outputs
        if is_drafter and not self._devices:  # pages that are never written take no memory
            rows = min(rows, _USUAL_DRAFT_ROWS)
            if self._has_one_layer:  # whose graph is mostly logits
                found[HOST, footprint.COMPUTE] = found[HOST, footprint.COMPUTE] * rows // self.max_outputs
        found[HOST, footprint.COMPUTE] += 4 * rows * self.model.vocabulary_size
        found[HOST, footprint.CACHE] += lib.llama_n_ctx(self.pointer) * _BYTES_FOR_A_CELL
        for (device, part), size in found.items():
            self.footprint[device, footprint.DRAFTER if is_drafter else part] += size

    def _decode(self, batch: Batch, states: Rows | None) -> None:
        outputs = sum(batch.outputs)
        if not 0 < len(batch) <= self.batch_size or outputs > self.max_outputs:
            raise ValueError(
                f"a batch holds 1 to {self.batch_size} tokens, at most {self.max_outputs} with outputs"
            )
        if min(batch.tokens) < 0 or max(batch.tokens) >= self.model.vocabulary_size:
            raise ValueError("a token is outside the vocabulary")
        self._check_lanes(*batch.lanes)
        self._decoded = []
        only_caches = self._has_one_layer and not batch.outputs[0]
        ledger = self._ledger.for_pass(batch.shares) if batch.shares else None
        native = self._memory.fill(batch, states)
        if self._outputs is None:
            self._run(lib.llama_decode, native, only_caches, ledger)
        else:
            # Only then is the pass one graph, whose rows are in the batch's order.
            holds = all(batch.outputs) and (
                self.model.can_roll_back or len(set(map(tuple, batch.lanes))) == 1
            )
            self._outputs.forget()
            with self._outputs.holding(len(batch)) if holds else nullcontext():
                self._run(lib.llama_decode, native, only_caches, ledger)
            self.clock.call(self._outputs.collect, self.listed)
        self._decoded = list(batch.outputs)
        if outputs > self._most_outputs:  # llama.cpp has outgrown a buffer, which the heap would keep
            self._most_outputs = outputs
            release_free_memory()

    def _run(self, function: Any, batch: Any, only_caches: bool = False, ledger: int | None = None) -> None:
        if kernels := self.model.kernels:
            status = self.clock.call(
                kernels.backend.run,
                kernels.table,
                only_caches,
                ledger,
                function,
                self.pointer,
                ctypes.addressof(batch),
            )
        else:
            status = self.clock.call(function, self.pointer, batch)
        if status == 1:
            raise Eagle3Error(f"The cache of {self.model.header.name} is full. Raise -c.")
        if status != 0:
            raise Eagle3Error(
                f"llama.cpp failed to run {self.model.header.name} (status {status}). "
                "If memory ran out, lower -c or -ngl."
            )

    def _check_lanes(self, *groups: Sequence[int]) -> None:
        if not (all(groups) and all(map(self._all_lanes.issuperset, groups))):
            raise ValueError(f"lanes run from 0 to {self.lanes - 1}, and a token needs at least one")

    def _cache_with(self, *lanes: int) -> Any:
        self._check_lanes(lanes)
        return self.pointer and self._cache  # which is gone once the context is closed

    def check_output(self, row: int) -> None:
        if not (0 <= row < len(self._decoded) and self._decoded[row]):
            raise ValueError(f"row {row} of the last pass has no output")

    def fetch_logits(self, row: int) -> None:
        """Make sure that llama.cpp's copy of a row is on the host."""
        self.check_output(row)
        if self._outputs:
            self.clock.call(self._outputs.fetch, row)

    def _logits_address(self, row: int) -> int:
        self.fetch_logits(row)
        address: int = _logits_at(self.pointer, row)
        return address

    def _logits_in_place(self, row: int) -> Rows:
        return floats_at(self._logits_address(row), self.model.vocabulary_size)

    def logits(self, row: int) -> Rows:
        return self._logits_in_place(row).copy()

    def best_token(self, row: int) -> int:
        if self._outputs:
            self.check_output(row)
            if (best := self._outputs.best(row)) is not None:
                return best
        return int(self._logits_in_place(row).argmax())

    def shortlist(self, row: int, least: int) -> TopK | None:
        """At least so many of its likeliest tokens, if a device has ranked them."""
        self.check_output(row)
        return self._outputs.shortlist(row, least) if self._outputs else None

    def _try_ranking(self) -> None:
        """After a pass over one token. A device whose ranking is wrong must not choose the text."""
        if not (outputs := self._outputs):
            return
        logits = self.logits(0)
        for count in (1, MAX_TOP_K):
            outputs.collect(count)
            if not outputs.agrees_with(logits):
                logger.warning("%s ranks logits wrongly, so they are all copied from it.", self.model.device)
                self._outputs = None
                return

    @property
    def graphs_reused(self) -> int:
        """The passes so far for which llama.cpp did not have to build a graph."""
        return int(lib.llama_perf_context(self.pointer).n_reused)

    def wait(self) -> None:
        """Until the last pass is over. On a GPU, `decode` only starts it."""
        self.clock.call(lib.llama_synchronize, self.pointer)

    def cached(self, lane: int) -> int:
        """How many positions a lane holds."""
        return int(lib.llama_memory_seq_pos_max(self._cache_with(lane), lane)) + 1

    def can_return_to(self, lane: int, length: int) -> bool:
        """Whether a lane could go on from its first `length` positions."""
        if not self.can_roll_back:
            return length in (0, self.cached(lane))
        if not self.model.sliding_window:
            return True
        # llama.cpp recycles the cells that a sliding window has left behind.
        oldest: int = lib.llama_memory_seq_pos_min(self._cache_with(lane), lane)
        return oldest <= max(length - self.model.sliding_window + 1, 0)

    def truncate(self, lane: int, length: int) -> None:
        if not self.clock.call(lib.llama_memory_seq_rm, self._cache_with(lane), lane, length or -1, -1):
            raise ValueError("this cache can't roll back")

    def forget_before(self, lane: int, start: int) -> None:
        self.clock.call(lib.llama_memory_seq_rm, self._cache_with(lane), lane, 0, start)

    def save_state(self, lane: int) -> "ctypes.Array[ctypes.c_uint8]":
        """A lane's recurrent state, without its attention's cache."""
        self._check_lanes((lane,))
        size: int = lib.llama_state_seq_get_size_ext(self.pointer, lane, _STATE_ONLY)
        state = (ctypes.c_uint8 * size)()
        if not self.clock.call(
            lib.llama_state_seq_get_data_ext, self.pointer, state, len(state), lane, _STATE_ONLY
        ):
            raise Eagle3Error(f"llama.cpp cannot save the state of {self.model.header.name}. Use --no-draft.")
        return state

    def restore_state(self, lane: int, state: "ctypes.Array[ctypes.c_uint8]") -> None:
        """Then truncate the lane to the length that it had."""
        self._check_lanes((lane,))
        if not self.clock.call(
            lib.llama_state_seq_set_data_ext, self.pointer, state, len(state), lane, _STATE_ONLY
        ):
            raise Eagle3Error(
                f"llama.cpp cannot restore the state of {self.model.header.name}. Use --no-draft."
            )

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        """Add a range of one lane's positions to another. No data moves."""
        if not self.can_share:
            raise ValueError("this cache can't share part of a lane")
        self.clock.call(
            lib.llama_memory_seq_cp, self._cache_with(source, destination), source, destination, start, stop
        )
