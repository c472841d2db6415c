"""Counts what crosses to a device in a greedy round, with a vocabulary of 151,936 tokens.

The device is an RPC worker behind a relay, which sees every copy and every wait that llama.cpp asks of a
backend. The models are generated, and the planner is given a GPU's costs. Needs
`python scripts/llama_source.py --server` and llama-cpp-python built with RPC.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import cast
from unittest.mock import patch

from eagle3_convert import convert_drafter, convert_target
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.decoding.stopping import StoppingText
from eagle3_gguf.drafters.eagle3.drafter import Eagle3Drafter
from eagle3_gguf.loading.layout import choose_layout
from eagle3_gguf.loading.pair import ModelFiles, open_pair

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support import tiny_models
from tests.support.decoders import build_default_decoder
from tests.support.gpu_costs import GpuCosts
from tests.support.rpc_workers import Relay, start_worker

VOCABULARY = 151_936
_PROMPT = list(range(10, 110))


def make_files(folder: Path) -> ModelFiles:
    model = tiny_models.target(vocab_size=VOCABULARY)
    # A head this wide has a close rival for every token, unless its logits are spread out.
    model.tensors["lm_head.weight"] *= 3
    convert_target(model.save(folder / "target"), target := folder / "target.gguf", "q8_0")
    convert_drafter(
        tiny_models.good_drafter(model).save(folder / "drafter"), target, folder / "drafter.gguf", "f32"
    )
    return ModelFiles(target, folder / "drafter.gguf")


@contextmanager
def behind_a_relay(files: ModelFiles) -> Iterator[tuple[Decoder, Relay]]:
    """Builds a decoder with both models on one RPC worker, and yields it with the relay to that worker."""
    with start_worker() as worker, closing(Relay(worker)) as relay, ExitStack() as stack:
        layout = choose_layout(DeviceFlags.parse(rpc=str(relay)), stack)
        names = layout.placement.devices[0].name if layout.placement.devices else None
        layout = choose_layout(DeviceFlags.parse(rpc=str(relay), device=names, device_draft=names), stack)
        yield build_default_decoder(open_pair(files, layout, stack), 512, GpuCosts()), relay


def count(decoder: Decoder, relay: Relay, rounds: int) -> dict[str, float]:
    """Returns the relay's counts for the mean round, and the most bytes that any one round moved."""
    context = decoder.target.context
    sequence = TokenSequence(context.model, _PROMPT, Sampling(temperature=0), StoppingText(), 512)
    while not sequence.tally.rounds:
        decoder.step([sequence])
    relay.counts.clear()
    drafting = cast(Eagle3Drafter, decoder.drafter).context if decoder.drafter else None
    before = sequence.tally.drafted, context.graphs_reused, drafting.graphs_reused if drafting else 0
    moved = [0]
    for _ in range(rounds):
        decoder.step([sequence])
        moved.append(relay.counts["bytes up"] + relay.counts["bytes down"])
    passes = relay.counts["round trips"]
    return {name: total / rounds for name, total in relay.counts.items()} | {
        "most bytes": max(after - earlier for earlier, after in pairwise(moved)),
        "drafts": (sequence.tally.drafted - before[0]) / rounds,
        "target's reuse": (context.graphs_reused - before[1]) / rounds,
        "drafter's reuse": (drafting.graphs_reused - before[2]) / max(passes - rounds, 1) if drafting else 0,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=60)
    rounds, columns = parser.parse_args().rounds, {}
    with tempfile.TemporaryDirectory() as folder:
        files = make_files(Path(folder))
        for name, variable in (("All logits", "1"), ("Ranked there", "")):
            with patch.dict(os.environ, EAGLE3_GGUF_HOST_LOGITS=variable), behind_a_relay(files) as running:
                columns[name] = count(*running, rounds)
    print(f"{'In a round':18}", *(f"{name:>14}" for name in columns))
    for row in sorted({row for column in columns.values() for row in column}):
        print(f"{row:18}", *(f"{column.get(row, 0):14,.2f}" for column in columns.values()))


if __name__ == "__main__":
    main()
