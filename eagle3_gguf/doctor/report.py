"""Formats the findings of `doctor` for people to read."""

from collections.abc import Iterator
from typing import Any

from eagle3_convert.files.inputs import describe_size
from eagle3_gguf.llama.footprint import PARTS


def _size(size: int | None) -> str:
    return "?" if size is None else describe_size(size)


def _rows(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    engine, kernels = found["engine"], found["kernels"]
    yield "eagle3-gguf", f"{found['version']}, on Python {found['python']} and {found['system']}"
    yield "llama.cpp", f"from llama-cpp-python {engine['version']}"
    yield "Backends", ", ".join(engine["backends"])
    yield "Built for", " ".join(engine["cpu_features"])
    for index, device in enumerate(found["devices"]):
        text = f"{device['name']}: {device['description']}, {_size(device['free_bytes'])} free"
        yield ("", text) if index else ("Devices", f"{text}, {found['threads']} threads")
    reason = kernels.get("reason")
    chosen = f"{kernels['in_use']} (this CPU can run {', '.join(kernels['available'])})"
    yield "CPU kernels", f"llama.cpp's own: {reason}" if reason else chosen
    if weights := found.get("weights"):
        paths = {"tuned": "our tuned kernels", "general": "our general path", "stock": "llama.cpp's kernels"}
        yield "Weights", ", ".join(f"{part:.1%} on {paths[path]}" for path, part in weights.items() if part)
    for label, cache in zip(("Our cache", "Hub cache"), found["caches"].values(), strict=True):
        yield (
            label,
            f"{cache['path']}, {_size(cache['bytes'])}{'' if cache['writable'] else ', not writable'}",
        )


def _memory(memory: dict[str, Any]) -> Iterator[str]:
    layers = "all" if memory["n_gpu_layers"] < 0 else memory["n_gpu_layers"]
    yield f"\nMemory, with -c {memory['ctx_size']} and -ngl {layers}:"
    yield " " * 12 + "".join(f"{heading.capitalize():>10}" for heading in (*PARTS, "in all", "room"))
    for name, parts in memory["devices"].items():
        sizes = [parts[part] for part in PARTS]
        yield f"{name:12}" + "".join(f"{_size(size):>10}" for size in (*sizes, sum(sizes), parts["room"]))


def format_findings(found: dict[str, Any]) -> str:
    lines = [f"{label:13}{text}" for label, text in _rows(found)]
    lines += _memory(found["memory"]) if "memory" in found else ()
    for advice in found["advice"]:
        lines += ["", advice["problem"], *([f"  {advice['command']}"] if "command" in advice else ())]
        if "wheel_command" in advice:
            lines += [
                "Or first try a ready-made wheel, which needs no compiler:",
                f"  {advice['wheel_command']}",
            ]
    return "\n".join(lines)
