"""The flag groups that only `serve` takes, in llama-server's spelling."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MIB, read_text
from eagle3_gguf.cli.options import PARALLEL_FLAG, EngineOptions
from eagle3_gguf.cli.template_options import ReasoningOptions
from eagle3_gguf.config.limits import AUTO_PARALLEL
from eagle3_gguf.drafters.spec_types import NO_SPECULATION, SpecType, parse_spec_types
from eagle3_gguf.loading.requested_types import (
    LENIENT_TYPE,
    check_drafter_type,
    check_lookup_types,
    requested_sidecar,
)

logger = logging.getLogger(__name__)


class _NotGiven(str):
    """Marks the default of --spec-type, so that it can be told from the same value typed by the user."""


_NO_SPEC_TYPE = _NotGiven(LENIENT_TYPE)


def _mark_default(context: Context, value: str) -> str:
    source = context.get_parameter_source("spec_type")
    return _NO_SPEC_TYPE if source is None or source.name == "DEFAULT" else value


@dataclass(frozen=True, kw_only=True)
class ServerEngineOptions:
    """The flags by which `serve` adds to `EngineOptions`, or spells them another way."""

    hub_model: Annotated[
        str | None, Option("-hf", "-hfr", "--hf-repo", metavar="ID", help="The same as -m.")
    ] = None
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
    ] = None
    spec_type: Annotated[
        str,
        Option(
            help="Picks that type of drafter from the model's repository. none is the same as --no-draft.",
            callback=_mark_default,
            show_default=False,
        ),
    ] = _NO_SPEC_TYPE
    parallel: Annotated[
        int,
        Option(
            *PARALLEL_FLAG,
            help="The number of slots, each with -c tokens of KV cache. "
            "With -1, 4 slots share a KV cache of twice -c.",
        ),
    ] = AUTO_PARALLEL
    logical_batch: Annotated[
        int | None, Option("-b", "--batch-size", min=1, help="An upper bound for -ub.")
    ] = None
    physical_batch: Annotated[
        int, Option("-ub", "--ubatch-size", min=1, help="The most tokens in one forward pass.")
    ] = 512

    def engine_arguments(self, common: EngineOptions) -> dict[str, Any]:
        """Merges these flags with the common ones into the arguments of `Engine`."""
        if (common.model and self.hub_model) or (common.draft and self.hub_draft):
            raise Eagle3Error("A model is given twice. Use -m or -hf, and -md or -hfd.")
        model, draft = common.model or self.hub_model, common.draft or self.hub_draft
        types, no_draft = self._types(), common.no_draft or NO_SPECULATION in self._types()
        if no_draft and (unused := [name for name in types if name != NO_SPECULATION]):
            logger.warning("--spec-type %s has no effect, because drafting is off.", ",".join(unused))
        elif not (model or draft):  # The default model's drafter is known before it is downloaded.
            check_drafter_type(types, LENIENT_TYPE)
        return asdict(common) | {
            "model": model,
            "draft": draft if no_draft else requested_sidecar(types, model, draft) or draft,
            "no_draft": no_draft,
            "parallel": self.parallel,
            "batch_size": min(self.physical_batch, self.logical_batch or self.physical_batch),
        }

    @property
    def names_a_drafter_type(self) -> bool:
        return any(name.startswith("draft-") for name in self._types())

    def check_drafting(self, draft_type: str | None, *, has_lookup: bool) -> None:
        """Refuses, or warns of, a --spec-type that does not suit what was loaded."""
        check_drafter_type(self._types(), draft_type)
        check_lookup_types(self._types(), has_lookup=has_lookup)

    def _types(self) -> dict[str, SpecType]:
        return {} if isinstance(self.spec_type, _NotGiven) else parse_spec_types(self.spec_type)


@dataclass(frozen=True, kw_only=True)
class PoolOptions:
    """The flags that offer more models than one. A request then names the model that it wants."""

    add_model: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="Offer this model too, given as for -m. It may be repeated."),
    ] = None
    models_dir: Annotated[
        Path | None, Option(metavar="FOLDER", help="Offer the GGUFs in this folder and its subfolders.")
    ] = None
    local_models: Annotated[
        bool, Option("--local-models", help="Offer the models that the list command shows, such as Ollama's.")
    ] = False
    models_max: Annotated[
        int, Option(min=0, help="The most models to keep loaded. With 0, only the memory limits them.")
    ] = 4

    @property
    def offers_more(self) -> bool:
        return bool(self.add_model or self.models_dir or self.local_models)


@dataclass(frozen=True, kw_only=True)
class AccessOptions:
    """The flags that say who may call the server. Each list may be repeated, or joined by commas."""

    api_key: Annotated[
        list[str] | None,
        Option(
            envvar="LLAMA_API_KEY",
            metavar="KEY",
            help="Clients must send one of these keys, which commas separate.",
        ),
    ] = None
    api_key_file: Annotated[
        Path | None, Option(help="A file of more keys, which lines or commas separate.")
    ] = None
    cors_origins: Annotated[
        list[str] | None,
        Option(metavar="ORIGINS", help="Web pages that may call the server, such as http://localhost:3000."),
    ] = None
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Names besides localhost by which a proxy may reach the server."),
    ] = None

    def api_keys(self) -> list[str]:
        return _split_commas(self.api_key) + (_read_keys(self.api_key_file) if self.api_key_file else [])

    def origins(self) -> list[str]:
        return _split_commas(self.cors_origins)

    def hosts(self) -> list[str]:
        return _split_commas(self.allow_host)


def _split_commas(values: list[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",")]


def _read_keys(path: Path) -> list[str]:
    lines = [line.strip() for line in read_text(path, MIB).splitlines()]
    if not (keys := list(filter(None, _split_commas([line for line in lines if not line.startswith("#")])))):
        raise Eagle3Error(f"{path} has no keys. Put one on each line.")
    return keys


@dataclass(frozen=True, kw_only=True)
class TemplateOptions(ReasoningOptions):
    """The flags for the chat template's variables and for reasoning, with its budget."""

    reasoning_budget: Annotated[
        int, Option(min=-1, help="The most tokens of reasoning; 0 ends it at once, and -1 is no limit.")
    ] = -1
    reasoning_budget_message: Annotated[
        str, Option(help="Text that is added to reasoning whose budget is spent, before it is ended.")
    ] = ""
