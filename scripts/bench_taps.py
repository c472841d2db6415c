"""Times a pass whose hidden states come from the evaluation callback, against llama.cpp's own extraction."""

import argparse
import statistics
from unittest.mock import patch

from eagle3_convert.drafters.taps import usual_taps
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.system.cpu import default_threads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", help="a target whose hidden states llama.cpp can extract")
    parser.add_argument("--stock-kernels", action="store_true")
    given = parser.parse_args()
    path = ModelSources.locate(given.model, None, no_draft=True).target_file()
    with LlamaModel(path, stock_kernels=given.stock_kernels) as model:

        def target() -> Target:
            taps = usual_taps(model.layers)
            return Target(
                TargetContext(model, cells=256, outputs=128, threads=default_threads(), taps=taps), 1
            )

        native = target()
        with patch("eagle3_gguf.llama.target_context.TAPPED_ARCHITECTURES", ()):
            hooked = target()
        for size, pairs in ((1, 400), (4, 400), (128, 30)):
            ratios = [hooked.time_pass(size) / native.time_pass(size) for _ in range(pairs)]
            print(
                f"{size} tokens: {statistics.median(ratios):.3f} of the time, in the median of {pairs} pairs"
            )


if __name__ == "__main__":
    main()
