"""The parts of an EAGLE-3 drafter that run in NumPy, around either llama.cpp's graphs or ours."""

import numpy as np

from eagle3_convert.eagle3.wiring import Wiring
from eagle3_gguf.drafters.protocol import DraftModel
from eagle3_gguf.llama.batch import Rows


class CpuOperations:
    """Applies the norms and the bias that a drafter's `Wiring` asks for."""

    def __init__(self, drafter: DraftModel) -> None:
        header = drafter.header
        self.wiring = wiring = Wiring.read(header)
        self._epsilon = np.float32(header.get("eagle3.attention.layer_norm_rms_epsilon"))
        self._bias = np.array(wiring.fc_bias, np.float32)
        self._gains: Rows | None = None
        if wiring.norm_output:
            offset = header.tensors["output_norm.weight"].offset
            self._gains = np.fromfile(drafter.path, "<f4", header.count("embedding_length"), offset=offset)

    def _normed(self, rows: Rows) -> Rows:
        normed: Rows = rows / np.sqrt(np.square(rows).mean(axis=-1, keepdims=True) + self._epsilon)
        return normed

    def before_fc(self, features: Rows) -> Rows:
        if self.wiring.feature_norm is None:
            return features
        width = self.wiring.target_width if self.wiring.feature_norm == "each_tap" else features.shape[1]
        return self._normed(features.reshape(-1, width)).reshape(features.shape)

    def after_fc(self, states: Rows) -> Rows:
        return states + self._bias if self.wiring.fc_bias else states

    def between_depths(self, states: Rows) -> Rows:
        return states if self._gains is None else self._normed(states) * self._gains
