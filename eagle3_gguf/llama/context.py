"""A model's cache and graphs. Whatever would abort llama.cpp or read stray memory raises here instead."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.target_facts import TAPPED_ARCHITECTURES, no_taps_error
from eagle3_gguf.llama import preflight
from eagle3_gguf.llama.batch import Batch, BatchMemory, Rows, embeddings_only
from eagle3_gguf.llama.handle import Handle
from eagle3_gguf.llama.library import lib, logging_call, take_error
from eagle3_gguf.llama.model import Model

MAX_LANES = 256


def _view(pointer: Any, rows: int, width: int) -> Rows:
    if not pointer:
        raise ValueError("llama.cpp has no such output")
    floats: Any = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float * (rows * width))).contents
    return np.frombuffer(floats, np.float32).reshape(rows, width)


class Context(Handle):
    """What targets and drafters share. Outputs are copied out, because llama.cpp moves them between calls."""

    def __init__(
        self, model: Model, *, cells: int, lanes: int, batch_size: int, outputs: int, threads: int,
        other: "Context | None" = None, flash_attention: bool | None = None,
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
        if flash_attention is not None:
            params.flash_attn_type = int(flash_attention)
        elif model.kernels:
            # Left to decide, llama.cpp turns it off on seeing that another device computes it.
            params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
        with logging_call(), model.running():
            pointer = lib.llama_init_from_model(model.pointer, params)
            if not pointer:
                raise Eagle3Error(
                    f"llama.cpp cannot make a context of {cells} tokens for {model.header.name}: "
                    f"{take_error()}. Lower -c or -ngl."
                )
            super().__init__(pointer, lib.llama_free, [model, other] if other else [model])
        self._memory = BatchMemory(batch_size, lanes)
        self._decoded: list[bool] = []  # the output flags of the last pass

    def _decode(self, batch: Batch, states: Rows | None) -> None:
        if not 0 < len(batch) <= self.batch_size or sum(batch.outputs) > self.max_outputs:
            raise ValueError(
                f"a batch holds 1 to {self.batch_size} tokens, at most {self.max_outputs} with outputs"
            )
        if min(batch.tokens) < 0 or max(batch.tokens) >= self.model.vocabulary_size:
            raise ValueError("a token is outside the vocabulary")
        for lanes in batch.lanes:
            self._check_lanes(lanes)
        self._decoded = []
        self._run(lib.llama_decode, self._memory.fill(batch, states))
        self._decoded = list(batch.outputs)

    def _run(self, function: Any, batch: Any) -> None:
        with self.model.running():
            status = function(self.pointer, batch)
        if status == 1:
            raise Eagle3Error(f"The cache of {self.model.header.name} is full. Raise -c.")
        if status != 0:
            raise Eagle3Error(
                f"llama.cpp failed to run {self.model.header.name} (status {status}). "
                "If memory ran out, lower -c or -ngl."
            )

    def _check_lanes(self, lanes: Sequence[int]) -> None:
        if not lanes or min(lanes) < 0 or max(lanes) >= self.lanes:
            raise ValueError(f"lanes run from 0 to {self.lanes - 1}, and a token needs at least one")

    def check_output(self, row: int) -> None:
        if not (0 <= row < len(self._decoded) and self._decoded[row]):
            raise ValueError(f"row {row} of the last pass has no output")

    def logits(self, row: int) -> Rows:
        self.check_output(row)
        logits: Rows = _view(lib.llama_get_logits_ith(self.pointer, row), 1, self.model.vocabulary_size)[0]
        return logits.copy()

    def cached(self, lane: int) -> int:
        """How many positions a lane holds."""
        self._check_lanes([lane])
        return int(lib.llama_memory_seq_pos_max(lib.llama_get_memory(self.pointer), lane)) + 1

    def truncate(self, lane: int, length: int) -> None:
        self._check_lanes([lane])
        if not lib.llama_memory_seq_rm(lib.llama_get_memory(self.pointer), lane, length or -1, -1):
            raise ValueError("this cache can't roll back")

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        """Add a range of one lane's positions to another. No data moves."""
        self._check_lanes([source, destination])
        if not self.model.can_roll_back:
            raise ValueError("this cache can't share part of a lane")
        lib.llama_memory_seq_cp(lib.llama_get_memory(self.pointer), source, destination, start, stop)


class TargetContext(Context):
    def __init__(
        self, model: Model, *, cells: int, lanes: int = 1, batch_size: int = 512, outputs: int = 1,
        threads: int = 1, taps: Sequence[int] = (), flash_attention: bool | None = None,
    ) -> None:  # fmt: skip
        header = model.header
        if not model.generates_text:
            raise Eagle3Error(
                f"{header.name} ({header.architecture}) does not generate text token by token. "
                "Pass a causal language model with -m."
            )
        if taps and header.architecture not in TAPPED_ARCHITECTURES:
            raise no_taps_error(header.name, header.architecture)
        if not all(0 <= tap < model.layers for tap in taps):
            raise ValueError(f"taps run from 0 to {model.layers - 1}")
        super().__init__(
            model,
            cells=cells,
            lanes=lanes,
            batch_size=batch_size,
            outputs=outputs,
            threads=threads,
            flash_attention=flash_attention,
        )
        self.taps = tuple(taps)
        for tap in taps:
            lib.llama_set_embeddings_layer_inp(self.pointer, tap, True)
        with logging_call():  # the first pass sizes the buffers and pages the weights in
            self.decode(Batch([0], [0], [[0]], [True]))
            self.truncate(0, 0)
        self._decoded = []

    def decode(self, batch: Batch) -> None:
        self._decode(batch, None)

    def features(self, rows: Sequence[int]) -> Rows:
        """The taps side by side, for some rows of the last pass."""
        size, width = len(self._decoded), self.model.width
        if not size or not self.taps:
            raise ValueError("features need taps and a finished pass")
        layers = (lib.llama_get_embeddings_layer_inp(self.pointer, tap) for tap in self.taps)
        return np.concatenate([_view(layer, size, width)[list(rows)] for layer in layers], axis=1)


class Eagle3Context(Context):
    """The drafter's two graphs. It borrows what it lacks from the target, so closing that closes this."""

    def __init__(
        self, model: Model, target: TargetContext, *, cells: int, lanes: int = 1, batch_size: int = 64,
        threads: int = 1,
    ) -> None:  # fmt: skip
        if model.header.architecture != "eagle3":
            raise ValueError(f"{model.header.name} is not an eagle3 model")
        preflight.check_pair(target.model.header, model.header)
        super().__init__(
            model,
            cells=cells,
            lanes=lanes,
            batch_size=batch_size,
            outputs=batch_size,
            threads=threads,
            other=target,
        )
        self.feature_width = len(preflight.drafter_taps(model.header)) * target.model.width
        lib.llama_set_embeddings_nextn(self.pointer, True, True)
        with logging_call():
            self.decode(
                Batch([0], [0], [[0]], [True]), self.encode(np.zeros((1, self.feature_width), np.float32))
            )
            self.truncate(0, 0)
        self._decoded = []

    def encode(self, features: Rows) -> Rows:
        """Fuse the target's taps into the drafter's states."""
        if not 0 < len(features) <= self.batch_size or features.shape[1:] != (self.feature_width,):
            raise ValueError(
                f"the encoder takes 1 to {self.batch_size} rows of {self.feature_width} features"
            )
        features = np.ascontiguousarray(features, np.float32)
        self._decoded = []
        self._run(lib.llama_encode, embeddings_only(features))
        return _view(lib.llama_get_embeddings_nextn(self.pointer), len(features), self.model.width).copy()

    def decode(self, batch: Batch, states: Rows) -> None:
        if states.shape != (len(batch), self.model.width):
            raise ValueError(f"the decoder takes a state of width {self.model.width} with each token")
        if any(batch.outputs) and not all(batch.outputs):
            # The graph never selects rows, so llama.cpp would hand back the first ones.
            raise ValueError("a drafter's batch asks for every output or for none")
        self._decode(batch, np.ascontiguousarray(states, np.float32))

    def states(self, rows: Sequence[int]) -> Rows:
        """The layer's outputs before the final norm, which feed the next depth."""
        for row in rows:
            self.check_output(row)
        return _view(lib.llama_get_embeddings_nextn(self.pointer), len(self._decoded), self.model.width)[
            list(rows)
        ]
