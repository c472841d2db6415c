"""The flags that several commands share, in llama.cpp's spelling."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from eagle3_gguf.config.limits import DEFAULT_CONTEXT
from eagle3_gguf.models.defaults import DEFAULT_MODEL, NO_DRAFTER


def parse_gpu_layers(value: str) -> int | None:
    try:
        return None if value == "auto" else -1 if value == "all" else int(value)
    except ValueError:
        raise BadParameter("give a number of layers, 'all' or 'auto'.") from None


_ENGINE_FLAGS = (
    "model", "draft", "ctx_size", "threads", "n_gpu_layers", "no_draft", "chain", "stock_kernels",
    "chat_template_file", "no_lookup", "no_tree", "draft_window",
)  # fmt: skip


def engine_arguments(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The model flags among a command's parameters."""
    return {name: parameters[name] for name in _ENGINE_FLAGS} | dict(parameters.get("devices", {}))


_MODEL_KINDS = "a GGUF, a checkpoint folder, or a Hugging Face id such as org/name or org/name:Q4_K_M"

Model = Annotated[
    str | None,
    Option("-m", "--model", metavar="MODEL", help=f"The target: {_MODEL_KINDS}. [default: {DEFAULT_MODEL}]"),
]
Draft = Annotated[
    str | None,
    Option(
        "-md",
        "--model-draft",
        metavar="MODEL",
        help=f"Its drafter (EAGLE-3, DFlash, DSpark or MTP), a smaller related model, or '{NO_DRAFTER}'. "
        "[default: its MTP head, or a known target's own]",
    ),
]
ContextSize = Annotated[
    int | None,
    Option(
        "-c",
        "--ctx-size",
        help=f"Room for prompt and answer; 0 is the trained length. [default: up to {DEFAULT_CONTEXT}]",
    ),
]
Threads = Annotated[int | None, Option("-t", "--threads", help="CPU threads. [default: one for each core]")]
GpuLayers = Annotated[
    int | None,
    Option(
        "-ngl",
        "--n-gpu-layers",
        "--gpu-layers",
        parser=parse_gpu_layers,
        metavar="N",
        help="Layers to put on the GPUs, all or auto. [default: as many as fit]",
    ),
]
NoDraft = Annotated[bool, Option("--no-draft", help="Decode plainly, with no drafter and no lookup.")]
Chain = Annotated[
    int | None,
    Option(
        "--chain",
        metavar="K",
        help="Always draft the top-1 chain of K tokens, with no lookup. [default: trees sized by their cost]",
    ),
]
NoLookup = Annotated[bool, Option("--no-lookup", help="Don't draft from the prompt and the answer so far.")]
NoTree = Annotated[bool, Option("--no-tree", help="Size the drafts by their cost, but never branch.")]
DraftWindow = Annotated[
    int | None,
    Option(
        "--draft-window",
        metavar="N",
        help="The drafter reads at most N tokens. [default: by its kind]",
    ),
]
StockKernels = Annotated[
    bool, Option("--stock-kernels", help="Use llama.cpp's own CPU kernels in place of ours.")
]
TemplateFile = Annotated[
    Path | None, Option("--chat-template-file", help="A Jinja chat template to use in place of the model's.")
]

Temperature = Annotated[float, Option("--temp", "--temperature", help="Temperature; 0 is greedy.")]
TopK = Annotated[int, Option("--top-k", help="Keep the K likeliest tokens; 0 keeps all.")]
TopP = Annotated[float, Option("--top-p", help="Keep the likeliest tokens up to this total; 1 keeps all.")]
MinP = Annotated[float, Option("--min-p", help="Drop tokens below this share of the likeliest; 0 keeps all.")]
RepeatPenalty = Annotated[float, Option("--repeat-penalty", help="Penalty on the last 64 tokens; 1 is none.")]
Seed = Annotated[int | None, Option("-s", "--seed", help="Seed for sampling. [default: random]")]
Stop = Annotated[list[str] | None, Option("--stop", help="End the answer before this text. May be repeated.")]
MaxTokens = Annotated[
    int | None,
    Option("-n", "--n-predict", "--predict", help="The most tokens in an answer. [default: no limit]"),
]
System = Annotated[str | None, Option("-sys", "--system", help="The system message.")]

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
