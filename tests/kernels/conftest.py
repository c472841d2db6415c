"""This fixture quantises tiny targets for the kernels to run."""

from unittest.mock import patch

import pytest

from eagle3_gguf.models.conversion import convert
from eagle3_gguf.models.quantize import QUANTISATIONS
from tests.support import tiny_models


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """Gives a function that returns the file of a tiny target in the named quantisation."""
    folder = tmp_path_factory.mktemp("quantised")

    def make(kind, tied=False, width=256):
        path = folder / f"{kind}-{tied}-{width}.gguf"
        if not path.exists():
            sizes = {
                "hidden_size": width,
                "intermediate_size": 512,
                "vocab_size": 301,
            }  # a head of odd height
            checkpoint = tiny_models.target(tie_word_embeddings=tied, **sizes).save(path.with_suffix(""))
            with patch.dict(QUANTISATIONS, IQ3_S="IQ3_S"):  # This stands for the codebook types.
                convert(f"{checkpoint}:{kind}", None, path, None)
        return path

    return make
