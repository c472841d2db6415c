"""The flags for devices, the KV cache and the drafter's graph, checked before anything is loaded."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.targets.conversion import MAX_LAYERS
from eagle3_gguf.config.limits import (
    CACHE_TYPES,
    DEFAULT_CACHE_TYPE,
    DRAFT_GRAPHS,
    MAX_INT32,
    check_optional,
    is_quantised,
)

ListArgument = str | Iterable[Any] | None  # a list, or a string with commas as on the command line

MAX_DEVICES = 12  # llama.cpp's scheduler takes 16 backends, and the CPU has several.
MAX_OVERRIDES, MAX_PATTERN = 1024, 2048
NO_DEVICE = "none"
_SWITCH = {
    **dict.fromkeys(("on", "true", "enabled", "1"), True),
    **dict.fromkeys(("off", "false", "disabled", "0"), False),
    **dict.fromkeys(("auto", "none", "-1")),
}


def _items(given: ListArgument, separators: str = ",") -> list[str]:
    if given is None:
        return []
    values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    parts = (part.strip() for value in values for part in re.split(f"[{separators}]", str(value)))
    return [part for part in parts if part]


def _switch(flag: str, given: bool | str | None) -> bool | None:
    if (word := str(given).strip().lower()) not in _SWITCH:
        raise Eagle3Error(f"{flag} is {given!r}. Give on, off or auto.")
    return _SWITCH[word]


def _devices(flag: str, given: ListArgument) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = _items(given)
    if not names or len({name.lower() for name in names}) < len(names):
        raise Eagle3Error(f"{flag} is {given!r}. Name each device once, or give {NO_DEVICE}.")
    return () if names == [NO_DEVICE] else tuple(names)


def _split(given: ListArgument) -> tuple[float, ...]:
    try:
        fractions = tuple(map(float, _items(given, ",/")))
    except ValueError:
        fractions = (math.nan,)
    if not all(0 <= each < 1e30 for each in fractions):
        raise Eagle3Error(f"--tensor-split is {given!r}. Give a share for each device, such as 3,1.")
    return fractions if any(fractions) else ()


def _override(item: str) -> tuple[str, str]:
    pattern, _, buffer = item.partition("=")
    if not (0 < len(pattern) <= MAX_PATTERN and buffer and pattern.isprintable()):
        raise Eagle3Error(
            f"-ot has {item[:80]!r}. Give PATTERN=BUFFER, such as exps=CPU, with a pattern of up to "
            f"{MAX_PATTERN} characters."
        )
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise Eagle3Error(
            f"-ot has {pattern[:80]!r}, which is no regular expression: {error}. Fix it."
        ) from error
    return pattern, buffer


def _worker(item: str) -> tuple[str, int]:
    found = re.fullmatch(r"([\w.-]{1,253}):([0-9]{1,5})", item)
    if not (found and 0 < int(found[2]) < 65536):
        raise Eagle3Error(f"--rpc has {item[:80]!r}. Give HOST:PORT, with a name or an IPv4 address.")
    return found[1], int(found[2])


def _cache_type(flag: str, given: str | None) -> str:
    if (name := str(given or DEFAULT_CACHE_TYPE).strip().lower()) not in CACHE_TYPES:
        raise Eagle3Error(f"{flag} is {given!r}. Give one of {', '.join(CACHE_TYPES)}.")
    return name


def _draft_graph(given: str | None) -> str | None:
    if (name := str(given or "auto").strip().lower()) not in ("auto", *DRAFT_GRAPHS):
        raise Eagle3Error(f"--draft-graph is {given!r}. Give auto, {' or '.join(DRAFT_GRAPHS)}.")
    return None if name == "auto" else name


@dataclass(frozen=True)
class DeviceFlags:
    """The parsed flags. None leaves a choice to the memory fit, or to llama.cpp."""

    gpu_layers: int | None = None
    draft_gpu_layers: int | None = None
    devices: tuple[str, ...] | None = None
    draft_devices: tuple[str, ...] | None = None
    split: tuple[float, ...] = ()
    cpu_expert_layers: int | None = None
    overrides: tuple[tuple[str, str], ...] = ()
    flash_attention: bool | None = None
    cache_types: tuple[str, str] = (DEFAULT_CACHE_TYPE, DEFAULT_CACHE_TYPE)
    workers: tuple[tuple[str, int], ...] = ()
    fit: bool = True
    draft_graph: str | None = None

    @classmethod
    def parse(
        cls, *, n_gpu_layers: int | None = None, n_gpu_layers_draft: int | None = None,
        device: ListArgument = None, device_draft: ListArgument = None, tensor_split: ListArgument = None,
        n_cpu_moe: int | None = None, cpu_moe: bool = False, override_tensor: ListArgument = None,
        flash_attn: bool | str | None = None, cache_type_k: str | None = None,
        cache_type_v: str | None = None, rpc: ListArgument = None, fit: bool | str | None = None,
        draft_graph: str | None = None,
    ) -> "DeviceFlags":  # fmt: skip
        check_optional("The number of GPU layers (-ngl)", n_gpu_layers, -1, MAX_INT32)
        check_optional("The drafter's number of GPU layers (-ngld)", n_gpu_layers_draft, -1, MAX_INT32)
        check_optional("The number of layers with experts on the CPU (--n-cpu-moe)", n_cpu_moe, 0, MAX_INT32)
        overrides, workers = _items(override_tensor), _items(rpc)
        if len(overrides) > MAX_OVERRIDES or len(workers) > MAX_DEVICES:
            raise Eagle3Error(
                f"-ot takes {MAX_OVERRIDES} patterns, and --rpc {MAX_DEVICES} workers. Give no more."
            )
        flags = cls(
            n_gpu_layers,
            n_gpu_layers_draft,
            _devices("--device", device),
            _devices("--device-draft", device_draft),
            _split(tensor_split),
            MAX_LAYERS if cpu_moe else n_cpu_moe and min(n_cpu_moe, MAX_LAYERS),
            tuple(map(_override, overrides)),
            _switch("-fa", flash_attn),
            (_cache_type("-ctk", cache_type_k), _cache_type("-ctv", cache_type_v)),
            tuple(map(_worker, workers)),
            _switch("--fit", fit) is not False,
            _draft_graph(draft_graph),
        )
        if flags.flash_attention is False and flags.needs_flash_attention:
            raise Eagle3Error(
                f"-ctv {flags.cache_types[1]} needs flash attention. Drop -fa off, or use -ctv f16."
            )
        return flags

    @property
    def needs_flash_attention(self) -> bool:
        return is_quantised(self.cache_types[1])

    def for_llama_server(self) -> list[str]:
        """Returns the flags that are set, as llama-server's arguments, without the layer counts."""
        values = {
            "--device": self.devices is not None and (",".join(self.devices) or NO_DEVICE),
            "--device-draft": self.draft_devices is not None and (",".join(self.draft_devices) or NO_DEVICE),
            "--tensor-split": ",".join(map(str, self.split)),
            "-ot": ",".join(map("=".join, self.overrides)),
            "-fa": {None: "", True: "on", False: "off"}[self.flash_attention],
            "-ctk": self.cache_types[0] != DEFAULT_CACHE_TYPE and self.cache_types[0],
            "-ctv": self.cache_types[1] != DEFAULT_CACHE_TYPE and self.cache_types[1],
        }
        return [
            word
            for flag, value in values.items()
            if isinstance(value, str) and value
            for word in (flag, value)
        ]
