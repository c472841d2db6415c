"""The codebooks of the IQ1, IQ2 and IQ3 types, in the form that `src/expand.c` reads."""

from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import quants
from numpy.typing import NDArray

_IQ1_TYPES = (TensorType.IQ1_S, TensorType.IQ1_M)
CODEBOOK_TYPES = tuple(kind for kind in TensorType if kind.name.startswith(("IQ1_", "IQ2_", "IQ3_")))


@cache  # This also keeps each array alive, for the backend holds its address.
def codebook(kind: TensorType) -> NDArray[np.int8]:
    """Returns the entries of a type's codebook, one after another, with a byte for each value."""
    quantiser = getattr(quants, kind.name)
    quantiser.init_grid()
    values = quantiser.grid.ravel()
    if kind in _IQ1_TYPES:
        values = np.concatenate([8 * values + 1, 8 * values - 1])
    return np.array(values, np.int8)
