"""Joins the matrices that a DeepSeek checkpoint keeps apart: its experts, and the slices of `wo_a`."""

from dataclasses import dataclass

from eagle3_convert.block import mxfp4
from eagle3_convert.readers.manifest import TensorEntry
from eagle3_convert.readers.weights import EXL3, FLOAT_TYPES, Weight, stacked_rows


@dataclass(frozen=True)
class MatrixStack:
    """Matrices of one shape that a checkpoint keeps apart, and that the GGUF holds as one tensor."""

    key: str  # the name of the joined weight
    names: list[str]  # the matrices' names, without `.weight`
    shape: tuple[int, int]  # the shape of one matrix

    def _is_mxfp4(self, weights: dict[str, Weight]) -> bool:
        return any(f"{name}.scale" in weights for name in self.names)

    def stored_entries(self, weights: dict[str, Weight]) -> list[TensorEntry]:
        """Lists the tensors that the checkpoint must hold, for `check_manifest`."""
        if self._is_mxfp4(weights):
            return [entry for name in self.names for entry in mxfp4.stored_entries(name, *self.shape)]
        # FP8 is left out, because it would lack its scales here.
        allowed = (EXL3, *FLOAT_TYPES)
        return [TensorEntry(f"{name}.weight", "", self.shape, stored_as=allowed) for name in self.names]

    def joined(self, weights: dict[str, Weight], checkpoint: str) -> Weight:
        if self._is_mxfp4(weights):
            return mxfp4.stacked(weights, self.names, checkpoint)
        return stacked_rows([weights[f"{name}.weight"].cropped(self.shape) for name in self.names])
