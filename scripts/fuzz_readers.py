"""Damages a drafter's files at random, and reads them as a user's command would.

Each must work or raise `Eagle3Error`. An abort, a hang or running out of memory ends this process, after it
has printed the seed.
"""

import argparse
import faulthandler
import json
import logging
import random
import struct
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from eagle3_convert import Eagle3Error, Overrides, convert_drafter, convert_target
from eagle3_convert.inspection import inspect
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.rewiring import rewire
from eagle3_gguf import Engine

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support import tiny_models
from tests.support.process_memory import peak_memory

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
    attention_factor original_max_position_embeddings norm_output
"""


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


def _save_drafter(kind: str, model: tiny_models.Checkpoint, folder: Path) -> Path:
    if kind != "eagle3":
        from tests.support import tiny_blocks  # which loads torch

        block = (
            tiny_blocks.dspark(model, speculators=True, window=8)
            if kind == "dspark"
            else tiny_blocks.deepseek(model)
        )
        return block.save(folder)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    taps = {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}
    checkpoint = tiny_models.drafter(
        model, rope_scaling=yarn, eagle_config=taps, norm_output=True, sliding_window=8
    )
    checkpoint.tensors["fc.bias"] = np.ones(64, np.float32)
    return checkpoint.save(folder)


class Fuzzer:
    """Keeps a tiny drafter's checkpoint and GGUF, and writes damaged copies of them."""

    def __init__(self, folder: Path, drafter: str = "eagle3") -> None:
        model = tiny_models.target()
        self._folder, self._target, self._path = folder, folder / "target.gguf", folder / "damaged.gguf"
        convert_target(model.save(folder / "target"), self._target)
        convert_drafter(source := _save_drafter(drafter, model, folder / "drafter"), self._target, self._path)
        self._config, self._shard = (
            json.loads((source / "config.json").read_text()),
            max(source.glob("*.safetensors")),
        )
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
        kind, source = chance.choice(["gguf", "gguf", "config", "weights"]), self._folder / "drafter"
        if kind == "gguf":
            self._path.write_bytes(_damage_bytes(self._gguf, self._places, chance))
            other = self._folder / "rewired.gguf"
            return [
                lambda: json.dumps(inspect(self._path)),
                lambda: rewire(self._path, other, Overrides(rope_base=9)),
                self._run,
            ]
        config, header = self._config, list(range(8 + int.from_bytes(self._weights[:8], "little")))
        (source / "config.json").write_text(
            json.dumps(_damage_json(config, chance) if kind == "config" else config)
        )
        self._shard.write_bytes(
            _damage_bytes(self._weights, header, chance) if kind == "weights" else self._weights
        )
        return [lambda: json.dumps(inspect(source)), self._convert]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--drafter", choices=["eagle3", "dspark", "deepseek"], default="eagle3")
    given = parser.parse_args()
    logging.disable()
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = Fuzzer(Path(folder), given.drafter)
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
