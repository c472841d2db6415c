"""`eagle3-gguf serve`"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import eagle3_gguf
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MIB, parse_json_object, read_text
from eagle3_convert.files.text import valid_text
from eagle3_convert.readers.sources import ModelArgument
from eagle3_gguf.cli import options
from eagle3_gguf.cli.device_flags import with_device_flags
from eagle3_gguf.config.limits import AUTO_PARALLEL, check_max_tokens
from eagle3_gguf.config.sampling import ExtraSampling, Sampling
from eagle3_gguf.decoding.stopping import StoppingText
from eagle3_gguf.models.defaults import target_argument

_ALWAYS_TAKEN = ("draft-eagle3", "ngram-")
# llama-server's other types, and the drafters that each takes.
_DRAFT_TYPES = {
    "draft-dflash": ("draft-dflash", "draft-dspark"),
    **{name: (name,) for name in ("draft-dspark", "draft-simple", "draft-mtp")},
}


def _check_spec_type(given: str, possible: Collection[str]) -> None:
    if given != "none" and not all(
        kind.startswith(_ALWAYS_TAKEN) or kind in possible for kind in given.split(",")
    ):
        raise Eagle3Error(
            f"--spec-type {given} is not supported with these models. Leave it out: the drafter decides."
        )


@with_device_flags
def serve(
    model: options.Model = None,
    draft: options.Draft = None,
    hub_model: Annotated[
        str | None, Option("-hf", "-hfr", "--hf-repo", metavar="ID", help="The same as -m.")
    ] = None,
    hub_draft: Annotated[
        str | None,
        Option(
            "-hfd",
            "--hf-repo-draft",
            "--spec-draft-hf",
            "--spec-draft-model",
            metavar="ID",
            help="The same as -md.",
        ),
    ] = None,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name in the API.")] = None,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is all.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    api_key: Annotated[
        list[str] | None,
        Option(
            envvar="LLAMA_API_KEY",
            metavar="KEY",
            help="Clients must send one of these keys, which commas separate.",
        ),
    ] = None,
    api_key_file: Annotated[Path | None, Option(help="More keys, one on each line.")] = None,
    cors_origins: Annotated[
        list[str] | None,
        Option(metavar="ORIGINS", help="Web pages that may call the server, such as http://localhost:3000."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Names besides localhost by which a proxy may reach the server."),
    ] = None,
    parallel: Annotated[
        int,
        Option(
            "-np",
            "--parallel",
            help="Answers written at once, each with a cache of -c tokens. -1 is 4, in twice -c.",
        ),
    ] = AUTO_PARALLEL,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait. More get 429.")] = 64,
    logical_batch: Annotated[
        int | None, Option("-b", "--batch-size", min=1, help="An upper bound for -ub.")
    ] = None,
    physical_batch: Annotated[
        int, Option("-ub", "--ubatch-size", min=1, help="The most tokens in one pass.")
    ] = 512,
    ctx_size: options.ContextSize = None,
    threads: options.Threads = None,
    n_gpu_layers: options.GpuLayers = None,
    no_draft: options.NoDraft = False,
    spec_type: Annotated[
        str, Option(help="none is --no-draft. Otherwise the drafter's file decides.")
    ] = "draft-eagle3",
    chain: options.Chain = None,
    no_lookup: options.NoLookup = False,
    no_tree: options.NoTree = False,
    draft_window: options.DraftWindow = None,
    stock_kernels: options.StockKernels = False,
    chat_template_file: options.TemplateFile = None,
    chat_template_kwargs: Annotated[str, Option(metavar="JSON", help="Variables for the template.")] = "{}",
    reasoning: Annotated[
        Literal["on", "off", "auto"],
        Option("-rea", "--reasoning", help="Sets the template's enable_thinking."),
    ] = "auto",
    reasoning_format: Annotated[
        Literal["auto", "deepseek", "none"], Option(help="none leaves reasoning in the content.")
    ] = "auto",
    temperature: options.Temperature = Sampling.temperature,
    top_k: options.TopK = Sampling.top_k,
    top_p: options.TopP = Sampling.top_p,
    min_p: options.MinP = Sampling.min_p,
    typical_p: Annotated[float, Option("--typical", "--typical-p", help="Typical sampling; 1 is off.")] = 1.0,
    mirostat: Annotated[int, Option(help="Mirostat 1 or 2, in place of top-k and top-p.")] = 0,
    mirostat_ent: Annotated[float, Option(help="Its target entropy.")] = ExtraSampling.mirostat_tau,
    mirostat_lr: Annotated[float, Option(help="Its learning rate.")] = ExtraSampling.mirostat_eta,
    repeat_penalty: options.RepeatPenalty = Sampling.repeat_penalty,
    presence_penalty: Annotated[float, Option(help="Taken once off a repeated token's logit.")] = 0.0,
    frequency_penalty: Annotated[float, Option(help="The same, for each time that it came.")] = 0.0,
    repeat_last_n: Annotated[
        int, Option(help="How many tokens the penalties count; -1 is all.")
    ] = ExtraSampling.repeat_last_n,
    seed: options.Seed = None,
    stop: options.Stop = None,
    max_tokens: options.MaxTokens = None,
    **devices: Any,
) -> None:
    """Serve OpenAI's API and a chat page. Sampling flags are defaults, which a request can override."""
    engine_arguments = options.engine_arguments(locals())
    # Their libraries would slow every other command's start.
    from eagle3_gguf.api.service import Defaults, Service
    from eagle3_gguf.server.access import Access
    from eagle3_gguf.server.lifecycle import listen, run_server

    if (model and hub_model) or (draft and hub_draft):
        raise Eagle3Error("A model is given twice. Use -m or -hf, and -md or -hfd.")
    model, draft = model or hub_model, draft or hub_draft
    _check_spec_type(spec_type, _DRAFT_TYPES if model or draft else ())
    engine_arguments |= {"model": model, "draft": draft, "no_draft": no_draft or spec_type == "none"}
    check_max_tokens(max_tokens)
    StoppingText(stop or ())
    thinking = {} if reasoning == "auto" else {"enable_thinking": reasoning == "on"}
    defaults = Defaults(
        Sampling(temperature, top_k, top_p, min_p, repeat_penalty, seed),
        ExtraSampling(
            frequency_penalty, presence_penalty, repeat_last_n, typical_p, mirostat, mirostat_ent, mirostat_lr
        ),
        max_tokens,
        tuple(stop or ()),
        thinking | parse_json_object(chat_template_kwargs, "--chat-template-kwargs"),
        reasoning_format,
    )
    access = Access.of(_items(api_key) + _keys_in(api_key_file), _items(cors_origins), _items(allow_host))
    batch_size = min(physical_batch, logical_batch or physical_batch)
    with (
        listen(host, port) as listener,
        eagle3_gguf.Engine(**engine_arguments, parallel=parallel, batch_size=batch_size) as engine,
    ):
        if not no_draft:
            _check_spec_type(
                spec_type, [name for name, takes in _DRAFT_TYPES.items() if engine.draft_type in takes]
            )
        run_server(
            listener,
            engine,
            Service(engine.prompter, _name(alias, target_argument(model, draft)), defaults),
            access,
            max_queue,
        )


def _items(values: list[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",")]


def _keys_in(path: Path | None) -> list[str]:
    if path is None:
        return []
    lines = [line.strip() for line in read_text(path, MIB).splitlines()]
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise Eagle3Error(f"{path} has no keys. Put one on each line.")
    return keys


def _name(alias: str | None, model: ModelArgument) -> str:
    return valid_text(alias or (Path(model).name if os.path.exists(model) else model))
