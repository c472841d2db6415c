"""Inspects llama.cpp, the devices, the kernels, the download caches and a model's memory needs."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.readers.sources import ModelArgument
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.config.limits import MAX_CONTEXT, check_optional
from eagle3_gguf.doctor.gpus import BACKENDS, BUILD_NEEDS, find_gpus
from eagle3_gguf.doctor.wheels import index_for, wheel_command
from eagle3_gguf.ggml import bindings
from eagle3_gguf.kernels.backend import UnavailableError
from eagle3_gguf.kernels.coverage import ProductPath, fractions_by_path
from eagle3_gguf.kernels.selection import choose_kernels, variants
from eagle3_gguf.llama.devices import HOST, Device, backend_names, cpu_features, local_gpus
from eagle3_gguf.llama.footprint import PARTS
from eagle3_gguf.llama.host_weights import multiplied_on_host
from eagle3_gguf.llama.rpc_workers import connect
from eagle3_gguf.loading.load import plan_load
from eagle3_gguf.loading.memory_fit import MemoryFit
from eagle3_gguf.models.cache import cache_folder
from eagle3_gguf.process.library import START_UP_ERROR, reinstall_command
from eagle3_gguf.process.pin import PINNED_VERSION
from eagle3_gguf.system.cpu import default_threads
from eagle3_gguf.system.memory import available_memory


def _finite(size: float) -> int | None:
    return int(size) if math.isfinite(size) else None


def _device(device: Device) -> dict[str, Any]:
    return {"name": device.name, "description": device.description, "free_bytes": _finite(device.free)}


def _kernels() -> dict[str, Any]:
    try:
        return {"in_use": choose_kernels().name, "available": list(variants())}
    except UnavailableError as error:
        return {"in_use": "stock", "available": [], "reason": str(error)}


def _file_sizes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                yield Path(parent, name).lstat().st_size


def _cache(folder: Path) -> dict[str, Any]:
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.exists(each))
    is_writable = os.path.isdir(existing) and os.access(existing, os.W_OK)
    return {"path": str(folder), "bytes": sum(_file_sizes(folder)), "writable": is_writable}


def _advice(backends: list[str], gpus: list[Device]) -> Iterator[dict[str, str]]:
    """Yields the problems that keep llama.cpp off the system's best GPU, some with a command to fix them."""
    system_gpus = find_gpus()
    if system_gpus and not system_gpus[0].is_driven_by(backends):
        wanted = BACKENDS[system_gpus[0].maker][0]
        yield {
            "problem": f"This machine has {system_gpus[0].name}, and llama.cpp was built without {wanted}. "
            f"With {BUILD_NEEDS[wanted]} installed, run:",
            "command": reinstall_command([wanted, *backends]),
            "wheel_command": wheel_command(index_for(system_gpus[0])),
        }
    if START_UP_ERROR:
        yield {"problem": f"A backend of llama.cpp did not start ({START_UP_ERROR}). Check the GPU's driver."}
    elif system_gpus and system_gpus[0].is_driven_by(backends) and not gpus:
        yield {
            "problem": f"llama.cpp could use {system_gpus[0].name}, but does not see it. Check its driver."
        }


def _memory(fit: MemoryFit) -> dict[str, Any]:
    layout = fit.setup.layout
    return {
        "ctx_size": fit.setup.context_size,
        "n_gpu_layers": layout.gpu_layers if layout.placement.devices else 0,
        "devices": {
            name: {**{part: fit.footprint[name, part] for part in PARTS}, "room": _finite(room)}
            for name, room in fit.room.items()
        },
    }


def _weights(target: GgufHeader, fit: MemoryFit, kernels: Any) -> dict[ProductPath, float]:
    """Returns the fraction of the target's weights that takes each path."""
    layout = fit.setup.layout
    on_host = multiplied_on_host(target, layout.gpu_layers, layout.target_placement)
    return fractions_by_path(target, on_host, uses_our_kernels=kernels["in_use"] != "stock")


def examine(
    flags: DeviceFlags, model: ModelArgument | None = None, draft: ModelArgument | None = None, *,
    ctx_size: int | None = None, no_draft: bool = False, parallel: int | None = None,
) -> dict[str, Any]:  # fmt: skip
    """Returns the findings as a JSON object. With a model or a drafter, they include its memory needs."""
    check_optional("The context size (-c)", ctx_size, 0, MAX_CONTEXT)
    # These are read before our kernels register themselves as a backend.
    backends, gpus = backend_names(), local_gpus()
    host = {"name": HOST, "description": bindings.cpu_name(), "free_bytes": int(available_memory())}
    with ExitStack() as stack:
        found = {
            "version": version("eagle3-gguf"),
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.machine()}",
            "engine": {
                "version": PINNED_VERSION,
                "backends": backends,
                "cpu_features": cpu_features(),
            },
            "threads": default_threads(),
            "devices": [host, *map(_device, [*connect(flags.workers, stack), *gpus])],
            "kernels": _kernels(),
            "caches": {"ours": _cache(cache_folder()), "hub": _cache(Path(HF_HUB_CACHE))},
            "advice": list(_advice(backends, gpus)),
        }
        if model is not None or draft is not None:
            config = EngineConfig(
                model=model,
                draft=draft,
                ctx_size=ctx_size,
                no_draft=no_draft,
                parallel=parallel,
                threads=default_threads(),
                devices=flags,
            )
            files, fit = plan_load(config, stack)
            found["memory"] = _memory(fit)
            found["weights"] = _weights(files.headers[files.target], fit, found["kernels"])
    return found
