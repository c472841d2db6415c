"""The operations on a context's KV cache, and on the recurrent state that some models keep beside it."""

import ctypes
from collections.abc import Sequence
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.llama.clock import Clock
from eagle3_gguf.llama.handle import Handle
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process.library import lib

MAX_LANES = 256
_RECURRENT_STATE_ONLY = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class KvCache(Handle):
    """The part of a `Context` that edits its KV cache. A lane is what llama.cpp calls a sequence id."""

    model: LlamaModel
    clock: Clock

    def _set_up_kv_cache(self, lanes: int, *, can_roll_back: bool, can_share: bool) -> None:
        self.lanes = lanes
        self.can_roll_back = can_roll_back
        self.can_share = can_share
        # A recurrent state can roll this many drafts back without a snapshot. Only some architectures can.
        self.undo_depth: int = lib.llama_n_rs_seq(self.pointer)
        self._cache = lib.llama_get_memory(self.pointer)
        self._all_lanes = frozenset(range(lanes))

    def _check_lanes(self, *groups: Sequence[int]) -> None:
        if not (all(groups) and all(map(self._all_lanes.issuperset, groups))):
            raise ValueError(f"lanes run from 0 to {self.lanes - 1}, and a token needs at least one")

    def _cache_with(self, *lanes: int) -> Any:
        """Returns llama.cpp's memory object, once it is sure that the lanes exist and the context is open."""
        self._check_lanes(lanes)
        return self.pointer and self._cache

    def cached(self, lane: int) -> int:
        """Returns how many positions a lane holds."""
        return int(lib.llama_memory_seq_pos_max(self._cache_with(lane), lane)) + 1

    def can_return_to(self, lane: int, length: int) -> bool:
        """Returns whether a lane could go on from its first `length` positions."""
        if not self.can_roll_back:
            return length in (0, self.cached(lane))
        if not self.model.sliding_window:
            return True
        # llama.cpp recycles the cells that a sliding window has left behind.
        oldest: int = lib.llama_memory_seq_pos_min(self._cache_with(lane), lane)
        return oldest <= max(length - self.model.sliding_window + 1, 0)

    def truncate(self, lane: int, length: int) -> None:
        """Rolls a lane back to its first `length` positions."""
        if not self.clock.call(lib.llama_memory_seq_rm, self._cache_with(lane), lane, length or -1, -1):
            raise ValueError("this KV cache can't roll back")

    def forget_before(self, lane: int, start: int) -> None:
        """Removes a lane's positions before `start`."""
        self.clock.call(lib.llama_memory_seq_rm, self._cache_with(lane), lane, 0, start)

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        """Adds a range of one lane's positions to another lane. They share the cells, so no data moves."""
        if not self.can_share:
            raise ValueError("this KV cache can't share part of a lane")
        self.clock.call(
            lib.llama_memory_seq_cp, self._cache_with(source, destination), source, destination, start, stop
        )

    def save_state(self, lane: int) -> "ctypes.Array[ctypes.c_uint8]":
        """Returns a snapshot of a lane's recurrent state, without its keys and values."""
        self._check_lanes((lane,))
        size: int = lib.llama_state_seq_get_size_ext(self.pointer, lane, _RECURRENT_STATE_ONLY)
        state = (ctypes.c_uint8 * size)()
        if not self.clock.call(
            lib.llama_state_seq_get_data_ext, self.pointer, state, len(state), lane, _RECURRENT_STATE_ONLY
        ):
            raise Eagle3Error(f"llama.cpp cannot save the state of {self.model.header.name}. Use --no-draft.")
        return state

    def restore_state(self, lane: int, state: "ctypes.Array[ctypes.c_uint8]") -> None:
        """Puts a snapshot back. The caller must then truncate the lane to the length that it had."""
        self._check_lanes((lane,))
        if not self.clock.call(
            lib.llama_state_seq_set_data_ext, self.pointer, state, len(state), lane, _RECURRENT_STATE_ONLY
        ):
            raise Eagle3Error(
                f"llama.cpp cannot restore the state of {self.model.header.name}. Use --no-draft."
            )
