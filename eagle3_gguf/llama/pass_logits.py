"""Reads the logits of a context's last pass, from the host or from the device that computed them."""

import logging

from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.clock import Clock
from eagle3_gguf.llama.device_outputs import MAX_TOP_K, DeviceOutputs, TopK
from eagle3_gguf.llama.handle import Handle
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.output_arrays import floats_at, logits_at

logger = logging.getLogger(__name__)


class PassLogits(Handle):
    """The part of a `Context` that reads logits. A row is a token's index in the last batch."""

    model: LlamaModel
    clock: Clock
    _device_outputs: DeviceOutputs | None  # None if llama.cpp copies all logits to the host
    _output_flags: list[bool]  # for each row of the last pass, or empty if it has left no outputs

    def check_output(self, row: int) -> None:
        if not (0 <= row < len(self._output_flags) and self._output_flags[row]):
            raise ValueError(f"row {row} of the last pass has no output")

    def fetch_logits(self, row: int) -> None:
        """Makes sure that a row is in llama.cpp's buffer on the host."""
        self.check_output(row)
        if self._device_outputs:
            self.clock.call(self._device_outputs.fetch, row)

    def _logits_address(self, row: int) -> int:
        self.fetch_logits(row)
        address: int = logits_at(self.pointer, row)
        return address

    def _logits_in_place(self, row: int) -> Rows:
        return floats_at(self._logits_address(row), self.model.vocabulary_size)

    def logits(self, row: int) -> Rows:
        """Returns a copy of a row, because llama.cpp moves its buffer between calls."""
        return self._logits_in_place(row).copy()

    def best_token(self, row: int) -> int:
        if self._device_outputs:
            self.check_output(row)
            if (best := self._device_outputs.best(row)) is not None:
                return best
        return int(self._logits_in_place(row).argmax())

    def top_k(self, row: int, least: int) -> TopK | None:
        """Returns at least that many of a row's likeliest tokens, if a device has ranked them."""
        self.check_output(row)
        return self._device_outputs.top_k(row, least) if self._device_outputs else None

    def _test_device_top_k(self) -> None:
        """Checks the device's ranking of a one-token pass, so that a faulty one never chooses the text."""
        if not (outputs := self._device_outputs):
            return
        logits = self.logits(0)
        for count in (1, MAX_TOP_K):
            outputs.collect(count)
            if not outputs.agrees_with(logits):
                logger.warning("%s ranks logits wrongly, so they are all copied from it.", self.model.device)
                self._device_outputs = None
                return
