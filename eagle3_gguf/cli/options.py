"""The flags that several commands share, in llama.cpp's spelling.

The dataclasses are flag groups, which `with_flag_groups` expands. A new argument of `Engine` needs only a
field of the same name in one of the groups behind `EngineOptions`. A flag that some command takes without
its group is declared first, as a type alias.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from eagle3_gguf.config.limits import CACHE_TYPES, DEFAULT_CACHE_TYPE, DEFAULT_CONTEXT
from eagle3_gguf.models.defaults import DEFAULT_MODEL, NO_DRAFTER

_MODEL_KINDS = "a GGUF, a checkpoint folder, or a Hugging Face id such as org/name or org/name:Q4_K_M"
_CACHE_TYPES = f"{', '.join(CACHE_TYPES)}. [default: {DEFAULT_CACHE_TYPE}]"

# The help or the default of these flags differs by command, so the commands share only their spellings.
MODEL_FLAG = ("-m", "--model")
CTX_SIZE_FLAG = ("-c", "--ctx-size")
GPU_LAYERS_FLAG = ("-ngl", "--n-gpu-layers", "--gpu-layers")
N_PREDICT_FLAG = ("-n", "--n-predict", "--max-tokens")
PARALLEL_FLAG = ("-np", "--parallel")
SEED_FLAG = ("-s", "--seed")


def parse_gpu_layers(value: str) -> int | None:
    """Parses a number of layers. "all" becomes -1, and "auto" becomes None."""
    try:
        return None if value == "auto" else -1 if value == "all" else int(value)
    except ValueError:
        raise BadParameter("give a number of layers, 'all' or 'auto'.") from None


Model = Annotated[
    str | None,
    Option(
        *MODEL_FLAG,
        metavar="MODEL",
        help=f"The target: {_MODEL_KINDS}. -hf is the same. [default: {DEFAULT_MODEL}]",
    ),
]
Draft = Annotated[
    str | None,
    Option(
        "-md",
        "--model-draft",
        metavar="MODEL",
        help=f"The drafter (EAGLE-3, DFlash, DSpark, MTP, ...), a smaller related model, or '{NO_DRAFTER}'. "
        "[default: the target's MTP head, or its default drafter if it has one]",
    ),
]
ContextSize = Annotated[
    int | None,
    Option(
        *CTX_SIZE_FLAG,
        help="The context size, for the prompt and the answer together; 0 is the length that the model was "
        f"trained on. [default: up to {DEFAULT_CONTEXT}]",
    ),
]
Threads = Annotated[int | None, Option("-t", "--threads", help="CPU threads. [default: one for each core]")]
GpuLayers = Annotated[
    int | None,
    Option(
        *GPU_LAYERS_FLAG,
        parser=parse_gpu_layers,
        metavar="N",
        help="Layers to offload to the GPUs: a number, all or auto. [default: as many as fit]",
    ),
]
NoDraft = Annotated[
    bool, Option("--no-draft", help="Turn speculative decoding off: no drafter and no prompt lookup.")
]
Temperature = Annotated[float, Option("--temp", "--temperature", help="Temperature; 0 is greedy.")]
System = Annotated[str | None, Option("-sys", "--system", help="The system message.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The flags that choose the models and how they run."""

    model: Model = None
    draft: Draft = None
    ctx_size: ContextSize = None
    threads: Threads = None
    stock_kernels: Annotated[
        bool, Option("--stock-kernels", help="Use llama.cpp's own CPU kernels in place of ours.")
    ] = False
    chat_template_file: Annotated[
        Path | None,
        Option("--chat-template-file", help="A Jinja chat template to use in place of the model's."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class DraftingOptions:
    """The flags that limit what is drafted."""

    no_draft: NoDraft = False
    chain: Annotated[
        int | None,
        Option(
            "--chain",
            metavar="K",
            help="Always draft the top-1 chain of K tokens, with no prompt lookup. "
            "[default: trees sized by their cost]",
        ),
    ] = None
    no_lookup: Annotated[
        bool, Option("--no-lookup", help="Don't draft from the prompt and the answer so far.")
    ] = False
    no_tree: Annotated[
        bool, Option("--no-tree", help="Draft only chains, whose length is still chosen by their cost.")
    ] = False
    draft_window: Annotated[
        int | None,
        Option(
            "--draft-window",
            metavar="N",
            help="The drafter attends to at most N tokens. [default: depends on the drafter]",
        ),
    ] = None
    draft_fp8_cache: Annotated[
        bool,
        Option("--draft-fp8-cache", help="Round the keys and values of DeepSeek's DSpark drafter to FP8."),
    ] = False
    draft_graph: Annotated[
        str | None,
        Option(
            "--draft-graph",
            metavar="auto|own|llama.cpp",
            help="The graph that runs an EAGLE-3, DFlash or DSpark drafter. [default: auto]",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """The flags for devices and the KV cache. The fields are the arguments of `DeviceFlags.parse`."""

    n_gpu_layers: GpuLayers = None
    n_gpu_layers_draft: Annotated[
        int | None,
        Option(
            "-ngld",
            "--gpu-layers-draft",
            "--n-gpu-layers-draft",
            "--spec-draft-ngl",
            parser=parse_gpu_layers,
            metavar="N",
            help="The drafter's GPU layers. [default: as -ngl, or all]",
        ),
    ] = None
    device: Annotated[
        str | None,
        Option("-dev", "--device", metavar="NAMES", help="The devices to use, or none. doctor lists them."),
    ] = None
    device_draft: Annotated[
        str | None,
        Option(
            "-devd",
            "--device-draft",
            "--spec-draft-device",
            metavar="NAMES",
            help="The drafter's devices. [default: the target's last GPU on this machine]",
        ),
    ] = None
    tensor_split: Annotated[
        str | None,
        Option(
            "-ts",
            "--tensor-split",
            metavar="N0,N1,...",
            help="The proportion of the layers on each device, such as 3,1. [default: by free memory]",
        ),
    ] = None
    n_cpu_moe: Annotated[
        int | None, Option("-ncmoe", "--n-cpu-moe", help="Keep the first N layers' experts on the CPU.")
    ] = None
    cpu_moe: Annotated[bool, Option("-cmoe", "--cpu-moe", help="Keep all experts on the CPU.")] = False
    override_tensor: Annotated[
        list[str] | None,
        Option(
            "-ot",
            "--override-tensor",
            metavar="PATTERN=BUFFER",
            help="Put the tensors that match PATTERN in that buffer type.",
        ),
    ] = None
    flash_attn: Annotated[
        str | None, Option("-fa", "--flash-attn", metavar="on|off|auto", help="Flash attention.")
    ] = None
    cache_type_k: Annotated[
        str | None,
        Option("-ctk", "--cache-type-k", metavar="TYPE", help=f"The KV cache's type for K: {_CACHE_TYPES}"),
    ] = None
    cache_type_v: Annotated[
        str | None,
        Option("-ctv", "--cache-type-v", metavar="TYPE", help=f"The KV cache's type for V: {_CACHE_TYPES}"),
    ] = None
    rpc: Annotated[
        str | None, Option("--rpc", metavar="HOST:PORT,...", help="Spread the target over these RPC workers.")
    ] = None
    fit: Annotated[
        str | None,
        Option("-fit", "--fit", metavar="on|off", help="Fit -c and -ngl to the free memory. [default: on]"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class EngineOptions(DeviceOptions, DraftingOptions, ModelOptions):
    """The flags of every command that builds an `Engine`. The fields are its arguments."""
