"""Checks this machine's llama.cpp build on tiny generated models. Needs the torch extra and no download.

For the CPU, and for each way of placing a target and its drafter on the devices: the target's logits and taps
must match the CPU's, EAGLE-3 and block drafters must match the float32 references, and text drafted as chains
and as trees must be the target's own. The exit status is 1 if anything fails.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from eagle3_convert import convert_drafter, convert_target
from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.config.limits import OWN_GRAPH
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.decoding.stopping import StoppingText
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.device_top_k import DeviceTopK
from eagle3_gguf.llama.devices import Device
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.layout import DeviceLayout, choose_layout
from eagle3_gguf.loading.pair import ModelFiles, open_pair
from eagle3_gguf.reference.eagle3 import Eagle3Reference

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support import block_drafters, layer_options, tiny_models
from tests.support.decoders import build_default_decoder
from tests.support.draft_trace import errors_by_depth, relative_error, trace_drafts
from tests.support.eagle3_drafters import worst_node_of_trees
from tests.support.gpu_costs import GpuCosts

TAPS = (2, 4, 5)
PROMPT = list(range(10, 110))  # longer than the drafter's batch
# This is in standard deviations of the logits. GPUs multiply in half precision, and a miswired drafter is
# off by over 1.
TOLERANCE = 0.1
_ON_CPU = DeviceLayout(0, 0)
_BLOCKS = ("dflash", "dspark", "v4.1")

Results = Iterator[tuple[str, float]]  # the name and the error of each check


def flags_to_try(devices: tuple[Device, ...]) -> dict[str, dict[str, Any]]:
    """Returns the flags of each placement. Most drafters here borrow the target's embedding and head."""
    found: dict[str, dict[str, Any]] = {"CPU": {"n_gpu_layers": 0}}
    if devices:
        both = {"device": devices[0].name, "device_draft": devices[0].name}
        found |= {
            "GPU": both,
            "GPU in part": both | {"n_gpu_layers": 4},
            "GPU, no flash attention": both | {"flash_attn": False},
            "target alone on the GPU": both
            | {"n_gpu_layers_draft": 0, "override_tensor": f"token_embd={devices[0].buffer_name}"},
            "drafter alone on the GPU": both | {"n_gpu_layers": 0, "n_gpu_layers_draft": -1},
        }
    if len(devices) > 1:
        names = [device.name for device in devices[:2]]
        found["two GPUs, the drafter away from the head"] = {
            "device": names, "tensor_split": "1,1", "device_draft": names[0],
        }  # fmt: skip
    return found


def _run_target(path: Path, tokens: list[int], layout: DeviceLayout) -> tuple[Rows, Rows]:
    with LlamaModel(path, layout.gpu_layers, placement=layout.target_placement) as model:
        context = TargetContext(model, cells=len(tokens), outputs=len(tokens), taps=TAPS)
        batch = Batch()
        batch.extend(tokens, 0, [0], output=True)
        context.decode(batch)
        rows = range(len(tokens))
        return np.array([context.logits(row) for row in rows]), context.features(rows)


def _shortfall(tokens: list[int], logits: Rows) -> float:
    """Returns how far an answer's worst token is from the CPU's first choice. Only a near tie may differ."""
    answer = enumerate(tokens[len(PROMPT) :], len(PROMPT) - 1)
    return float(max(logits[row].max() - logits[row, token] for row, token in answer) / logits.std())


def _answer_with_trees(
    files: ModelFiles, layout: DeviceLayout, sampling: Sampling
) -> tuple[list[int], float]:
    """Returns the tokens, and an error that is infinite unless trees branched and were partly accepted."""
    with ExitStack() as stack:
        pair = open_pair(files, layout, stack)
        decoder = build_default_decoder(pair, 256, GpuCosts())
        sequence = TokenSequence(pair.target, PROMPT, sampling, StoppingText(), len(PROMPT) + 24)
        with patch.object(decoder.target, "verify", wraps=decoder.target.verify) as verify:
            while not sequence.ended:
                decoder.step([sequence])
    branched = any(
        plan.tree and not plan.tree.is_chain for call in verify.call_args_list for plan in call.args[0]
    )
    return sequence.tokens, 0.0 if branched and sum(sequence.tally.accepted_at) > 0 else np.inf


def _check_trees(files: ModelFiles, layout: DeviceLayout) -> Results:
    tokens, unused = _answer_with_trees(files, layout, Sampling(temperature=0))
    yield (
        "trees' text against the CPU",
        unused + _shortfall(tokens, _run_target(files.target, tokens, _ON_CPU)[0]),
    )
    if layout.gpu_layers:
        with patch.object(DeviceTopK, "_ranking", autospec=True, side_effect=DeviceTopK._ranking) as ranking:
            sampled, _ = _answer_with_trees(files, layout, Sampling(seed=1))
        with patch.dict(os.environ, EAGLE3_GGUF_HOST_LOGITS="1"):
            expected, _ = _answer_with_trees(files, layout, Sampling(seed=1))
        source = "the device's ranking" if ranking.called else "the host's copy, as nothing is ranked there,"
        yield f"sampling from {source} against all logits", float(sampled != expected)


def _check_eagle3(files: ModelFiles, reference: Eagle3Reference, layout: DeviceLayout) -> Results:
    assert files.drafter
    trace = trace_drafts(files.target, files.drafter, PROMPT, rounds=6, layout=layout)
    logits, features = _run_target(files.target, trace.tokens, _ON_CPU)
    yield "drafts against the reference", max(errors_by_depth(trace, reference, features))
    yield "text against the CPU", _shortfall(trace.tokens, logits)


def _check_own_graph(
    folder: Path, model: tiny_models.Checkpoint, layouts: dict[str, DeviceLayout]
) -> Results:
    """Checks our graph with every option of a layer, a borrowed head, and blocks that have biases."""
    target, drafters = folder / "target.gguf", {}
    for name, checkpoint in (
        ("all options", layer_options.eagle3(model, "all together")[0]),
        ("borrowed head", tiny_models.good_drafter(model)),
    ):
        drafters[name] = checkpoint.save(folder / name), folder / f"{name}.gguf"
        convert_drafter(drafters[name][0], target, drafters[name][1], "f32")
    biased = layer_options.with_biases(block_drafters.BUILDERS["speculators"](model))
    block = block_drafters.converted(biased, target, folder / "biased")
    for place, layout in layouts.items():
        layout = replace(layout, draft_placement=replace(layout.draft_placement, draft_graph=OWN_GRAPH))
        for name, saved in drafters.items():
            error = worst_node_of_trees(target, model, *saved, layout)
            yield f"{place}, our graph, {name}: trees against the reference", error
        yield f"{place}, our graph: blocks against the reference", _check_block(model, target, block, layout)


def _check_block(
    model: tiny_models.Checkpoint, target: Path, saved: tuple[Path, Path], layout: DeviceLayout
) -> float:
    with block_drafters.opened(target, saved[1], layout=layout) as drafter:
        rounds = block_drafters.drive(drafter, gains=(3, 1, 19, 2))
    errors = block_drafters.errors(block_drafters.reference_of(saved[0], model), rounds)
    spread = np.std([each.logits[np.isfinite(each.logits)] for each in rounds])
    return float(errors[:, [0, 2]].max() / spread)  # of the logits, and of the tokens that were picked


def _drafters(model: tiny_models.Checkpoint) -> dict[str, tiny_models.Checkpoint]:
    return {
        "own reduced head": tiny_models.drafter(model),
        "narrow, own embedding": tiny_models.drafter(model, embedding=True, hidden_size=32),
        "borrowed head, partly accepted": tiny_models.good_drafter(model),
    }


def _measure_family(folder: Path, family: str, layouts: dict[str, DeviceLayout]) -> Results:
    model = tiny_models.target(qwen3=family == "qwen3")
    target, drafter = folder / "target.gguf", folder / "drafter.gguf"
    convert_target(model.save(folder / family), target, "f32")
    expected = _run_target(target, PROMPT, _ON_CPU)
    for place, layout in layouts.items():
        if layout.gpu_layers:
            for part, *pair in zip(
                ("logits", "taps"), _run_target(target, PROMPT, layout), expected, strict=True
            ):
                yield f"{place}: {part} against the CPU", relative_error(*pair)
    embedding, head = block_drafters.tables_of(model)
    for name, checkpoint in _drafters(model).items():
        convert_drafter(saved := checkpoint.save(folder / "drafter"), target, drafter, "f32")
        files = ModelFiles(target, drafter)
        reference = Eagle3Reference(saved, target_embedding=embedding, target_head=head)
        for place, layout in layouts.items():
            yield from (
                (f"{place}, {name}: {what}", error) for what, error in _check_eagle3(files, reference, layout)
            )
    for place, layout in layouts.items():  # with the last of those drafters
        yield from ((f"{place}: {what}", error) for what, error in _check_trees(files, layout))
    for kind in _BLOCKS if family == "llama" else ():
        (folder / kind).mkdir()
        block = block_drafters.converted(block_drafters.BUILDERS[kind](model), target, folder / kind)
        for place, layout in layouts.items():
            yield f"{place}, {kind}: blocks against the reference", _check_block(model, target, block, layout)
    if family == "llama":
        yield from _check_own_graph(folder, model, layouts)


def measure(folder: Path, placements: Mapping[str, DeviceLayout | int]) -> Results:
    """Runs every check in each placement. A number offloads that many layers of each model."""
    layouts = {
        place: DeviceLayout(each, each) if isinstance(each, int) else each
        for place, each in placements.items()
    }
    # The second family differs only inside its layers, so it skips the mixed placements.
    for family, some in (("llama", layouts), ("qwen3", dict(list(layouts.items())[:2]))):
        yield from ((f"{family}, {name}", error) for name, error in _measure_family(folder, family, some))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--require-gpu", action="store_true", help="fail if the build has no GPU")
    parser.add_argument("--rpc", metavar="HOST:PORT,...", help="check these workers in place of the GPUs")
    given, passed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        devices = choose_layout(DeviceFlags.parse(rpc=given.rpc), stack).placement.devices or ()
        layouts = {
            place: choose_layout(DeviceFlags.parse(rpc=given.rpc, **flags), stack)
            for place, flags in flags_to_try(devices).items()
        }
        for name, error in measure(Path(folder), layouts):
            passed.append(error < TOLERANCE)
            print(f"{'ok  ' if passed[-1] else 'FAIL'} {error:8.5f}  {name}", flush=True)
    print(f"{sum(passed)} of {len(passed)} checks are within {TOLERANCE}.")
    if devices:
        print(f"Devices: {', '.join(f'{device.name} ({device.description})' for device in devices[:2])}")
    else:
        print("This build of llama-cpp-python sees no GPU, so only the CPU was checked.")
    return 0 if all(passed) and (devices or not given.require_gpu) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Eagle3Error as failure:
        sys.exit(f"Error: {failure}")
