"""Damages a drafter's files at random, and reads them as a user's command would.

Each must work or raise `Eagle3Error`. An abort, a hang or running out of memory ends this process, after it
has printed the seed.
"""

import argparse
import faulthandler
import json
import logging
import math
import random
import struct
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from eagle3_convert import Eagle3Error, Overrides, convert_drafter, convert_target
from eagle3_convert.inspection import inspect
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.rewiring import rewire
from eagle3_gguf import Engine

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support import tiny_models
from tests.support.process_memory import peak_memory

if TYPE_CHECKING:
    from tests.support.tiny_blocks import BlockCheckpoint

_SECONDS_FOR_ONE = 60
_MAX_BYTES = 1e9
_NUMBERS = (
    0,
    1,
    2,
    3,
    7,
    9,
    31,
    63,
    65,
    128,
    513,
    65536,
    2**31 - 1,
    2**31,
    2**32 - 1,
    0x7FC00000,
    0x7F800000,
)
_VALUES: tuple[Any, ...] = (
    None,
    True,
    False,
    -1,
    0,
    1,
    3,
    0.5,
    1e-30,
    1e30,
    2**31 - 1,
    10**30,
    "",
    "yarn",
    [],
    [[]],
    [1, 2],
    [10**30],
    {},
    {"a": {}},
)
_KEYS = """
    rope_scaling rope_parameters rope_theta partial_rotary_factor rotary_dim sliding_window layer_types
    eagle_config transformer_layer_config speculators_config target_hidden_size quantization_config head_dim
    eagle_aux_hidden_state_layer_ids model_type type factor beta_fast beta_slow mscale mscale_all_dim truncate
    attention_factor original_max_position_embeddings norm_output codebook
"""
_NAME_ENDINGS = ("weight", "bias", "scale", "trellis", "suh", "svh", "su", "sv", "mcg", "mul1")
_TYPES_BY_SIZE = (
    ("U8", "I8", "BOOL", "F8_E4M3", "F8_E8M0"),
    ("F16", "BF16", "I16", "U16"),
    ("F32", "I32", "U32"),
    ("F64", "I64", "U64"),
)


def _damage_bytes(data: bytes, places: list[int], chance: random.Random) -> bytes:
    if chance.random() < 0.1:
        return data[: chance.choice([chance.choice(places), chance.randrange(len(data))])]
    damaged = bytearray(data)
    for _ in range(chance.choice([1, 1, 2])):
        at = chance.choice(places)
        patch = struct.pack("<I", chance.choice(_NUMBERS)) if chance.random() < 0.5 else chance.randbytes(1)
        damaged[at : at + len(patch)] = patch
    return bytes(damaged)


def _damage_json(value: dict[str, Any], chance: random.Random) -> dict[str, Any]:
    key = chance.choice([*value, *_KEYS.split()])
    if inner := [name for name, each in value.items() if isinstance(each, dict) and chance.random() < 0.3]:
        return value | {inner[0]: _damage_json(value[inner[0]], chance)}
    return value | {key: chance.choice(_VALUES)}


def _drafter(kind: str, model: tiny_models.Checkpoint) -> "tiny_models.Checkpoint | BlockCheckpoint":
    if kind != "eagle3":
        from tests.support import tiny_blocks  # which loads torch

        if kind == "dspark":
            return tiny_blocks.dspark(model, speculators=True, window=8)
        return tiny_blocks.deepseek(model)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    taps = {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}
    checkpoint = tiny_models.drafter(
        model, rope_scaling=yarn, eagle_config=taps, norm_output=True, sliding_window=8
    )
    checkpoint.tensors["fc.bias"] = np.ones(64, np.float32)
    return checkpoint


def _save_drafter(kind: str, storage: str, model: tiny_models.Checkpoint, folder: Path) -> Path:
    """Saves a checkpoint in `folder`, and returns the file of weights that is to be damaged."""
    checkpoint = _drafter(kind, model)
    if storage == "exl3":
        from tests.support.exl3 import in_exl3

        checkpoint, _ = in_exl3(checkpoint)
    checkpoint.save(folder)
    if not storage.endswith("bin"):
        return max(folder.glob("*.safetensors"))
    import torch

    from tests.support.torch_files import saved

    for path in folder.glob("*.safetensors*"):
        path.unlink()
    state = {name: torch.as_tensor(each) for name, each in checkpoint.tensors.items()}
    (path := folder / "pytorch_model.bin").write_bytes(saved(state, legacy=storage == "legacy-bin"))
    return path


def _damage_weights(data: bytes, storage: str, chance: random.Random) -> bytes:
    if storage.endswith("bin"):
        from tests.support.torch_files import damaged

        return damaged(data, chance)
    end = 8 + int.from_bytes(data[:8], "little")
    if chance.random() < 0.5:
        return _damage_bytes(data, list(range(end)), chance)
    # Damaged bytes seldom get past safetensors' own checks, so this keeps the file valid.
    header = json.loads(data[8:end])
    tensor = header[name := chance.choice(sorted(header))]
    match chance.choice(["name", "shape", "type", "values"]):
        case "name":
            other = f"{name.rpartition('.')[0]}.{chance.choice(_NAME_ENDINGS)}"
            header[name], header[other] = header.get(other), tensor
        case "shape":
            tensor["shape"] = chance.choice(
                [tensor["shape"][::-1], [1, *tensor["shape"]], [math.prod(tensor["shape"])]]
            )
        case "type":
            tensor["dtype"] = chance.choice(next(each for each in _TYPES_BY_SIZE if tensor["dtype"] in each))
        case _:
            data = _damage_bytes(data, [end + tensor["data_offsets"][0]], chance)
    text = json.dumps({key: each for key, each in header.items() if each}).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


class Fuzzer:
    """Keeps a tiny drafter's checkpoint and GGUF, and writes damaged copies of them."""

    def __init__(self, folder: Path, drafter: str = "eagle3", storage: str = "safetensors") -> None:
        model = tiny_models.target()
        self._folder, self._target, self._path = folder, folder / "target.gguf", folder / "damaged.gguf"
        convert_target(model.save(folder / "target"), self._target)
        self._storage, self._shard = (
            storage,
            _save_drafter(drafter, storage, model, source := folder / "drafter"),
        )
        convert_drafter(source, self._target, self._path)
        self._config = json.loads((source / "config.json").read_text())
        self._gguf, self._weights = self._path.read_bytes(), self._shard.read_bytes()
        end = min(tensor.offset for tensor in read_header(self._path).tensors.values())
        # Any byte of the header may be damaged, and those where a value starts are picked more often.
        keys = [key.encode() for key in read_header(self._path).metadata]
        self._places = [*range(end), *[self._gguf.index(key) + len(key) + 4 for key in keys] * 200]
        self._places += [
            *range(self._gguf.index(next(iter(read_header(self._path).tensors)).encode()), end)
        ] * 4

    def _run(self) -> None:
        with Engine(self._target, self._path, ctx_size=64, threads=1, chain=2) as engine:
            engine.generate([5, 6, 7], max_tokens=12)

    def _convert(self) -> None:
        convert_drafter(self._folder / "drafter", self._target, self._path)
        self._run()

    def steps(self, chance: random.Random) -> list[Callable[[], object]]:
        """Damages one file, and returns the operations to try on it."""
        # The GGUF is the same however the checkpoint is stored.
        often = "gguf" if self._storage == "safetensors" else "weights"
        kind, source = chance.choice([often, often, "config", "weights"]), self._folder / "drafter"
        if kind == "gguf":
            self._path.write_bytes(_damage_bytes(self._gguf, self._places, chance))
            other = self._folder / "rewired.gguf"
            return [
                lambda: json.dumps(inspect(self._path)),
                lambda: rewire(self._path, other, Overrides(rope_base=9)),
                self._run,
            ]
        config = self._config
        (source / "config.json").write_text(
            json.dumps(_damage_json(config, chance) if kind == "config" else config)
        )
        self._shard.write_bytes(
            _damage_weights(self._weights, self._storage, chance) if kind == "weights" else self._weights
        )
        return [lambda: json.dumps(inspect(source)), self._convert]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--drafter", choices=["eagle3", "dspark", "deepseek"], default="eagle3")
    parser.add_argument(
        "--storage", choices=["safetensors", "exl3", "bin", "legacy-bin"], default="safetensors"
    )
    given = parser.parse_args()
    logging.disable()
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = Fuzzer(Path(folder), given.drafter, given.storage)
        for seed in range(given.first, given.first + given.count):
            print(f"\rSeed {seed}", end="", flush=True)
            faulthandler.dump_traceback_later(_SECONDS_FOR_ONE, exit=True)
            for step in fuzzer.steps(random.Random(seed)):
                try:
                    step()
                    outcomes["worked"] += 1
                except Eagle3Error:
                    outcomes["refused"] += 1
            if peak_memory() > _MAX_BYTES:
                raise MemoryError(f"{peak_memory() / 1e6:.0f} MB")
    print(f"\n{json.dumps(outcomes)}")


if __name__ == "__main__":
    main()
