"""The flags for devices and caches, which every command that runs an engine takes."""

import inspect
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any, TypeVar

from typer import Option
from typer.core import TyperCommand

from eagle3_gguf.cli.options import parse_gpu_layers
from eagle3_gguf.config.limits import CACHE_TYPES, DEFAULT_CACHE_TYPE

_Command = TypeVar("_Command", bound=Callable[..., None])
_SWITCHES = ("-fa", "--flash-attn", "-fit", "--fit")
_TYPES = f"{', '.join(CACHE_TYPES)}. [default: {DEFAULT_CACHE_TYPE}]"


def _text(*names: str, metavar: str, help: str) -> tuple[object, None]:
    return Annotated[str | None, Option(*names, metavar=metavar, help=help)], None


# By `Engine`'s names for them: an annotation and a default.
_FLAGS: dict[str, tuple[object, object]] = {
    "n_gpu_layers_draft": (
        Annotated[
            int | None,
            Option(
                "-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", "--spec-draft-ngl",
                parser=parse_gpu_layers, metavar="N",
                help="The drafter's GPU layers. [default: as -ngl, or all]",
            ),
        ],
        None,
    ),
    "device": _text("-dev", "--device", metavar="NAMES", help="The devices to use, or none. See doctor."),
    "device_draft": _text(
        "-devd", "--device-draft", "--spec-draft-device", metavar="NAMES",
        help="The drafter's. [default: the target's last GPU on this machine]",
    ),
    "tensor_split": _text(
        "-ts", "--tensor-split", metavar="SHARES",
        help="Each device's share of the layers, such as 3,1. [default: by free memory]",
    ),
    "n_cpu_moe": (
        Annotated[int | None, Option("-ncmoe", "--n-cpu-moe", help="Keep N layers' experts on the CPU.")],
        None,
    ),
    "cpu_moe": (Annotated[bool, Option("-cmoe", "--cpu-moe", help="Keep all experts on the CPU.")], False),
    "override_tensor": (
        Annotated[
            list[str] | None,
            Option("-ot", "--override-tensor", metavar="PATTERN=BUFFER", help="Put matching tensors there."),
        ],
        None,
    ),
    "flash_attn": _text("-fa", "--flash-attn", metavar="on|off|auto", help="Flash attention."),
    "cache_type_k": _text("-ctk", "--cache-type-k", metavar="TYPE", help=f"Of the cached keys: {_TYPES}"),
    "cache_type_v": _text("-ctv", "--cache-type-v", metavar="TYPE", help="Of the cached values, likewise."),
    "rpc": _text("--rpc", metavar="HOST:PORT,...", help="Spread the target over these RPC workers."),
    "fit": _text("-fit", "--fit", metavar="on|off", help="Fit -c and -ngl to the free memory. [default: on]"),
}  # fmt: skip


def with_device_flags(command: _Command) -> _Command:
    """Shows Typer these flags in place of the command's `**devices`."""
    signature = inspect.signature(command)
    *own, _ = signature.parameters.values()
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, (annotation, default) in _FLAGS.items()
    ]
    command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    command.__annotations__.update({each.name: each.annotation for each in added})
    return command


def complete_switches(arguments: list[str]) -> list[str]:
    """A bare -fa, which older releases of llama.cpp took, means on."""
    return [
        word
        for argument, following in pairwise([*arguments, "--"])
        for word in ([argument, "on"] if argument in _SWITCHES and _is_flag(following) else [argument])
    ]


def _is_flag(argument: str) -> bool:
    return argument.startswith("-") and argument != "-1"


class CommandWithSwitches(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        return super().parse_args(ctx, complete_switches(args[:end]) + args[end:])
