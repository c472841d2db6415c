"""Lists the models on this machine with their default drafters, from their headers and with no network."""

from dataclasses import dataclass
from pathlib import Path

from eagle3_convert.eagle3.packing import Pack
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers import ollama
from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_convert.readers.sidecars import DRAFTER_MARKS, best_sidecar
from eagle3_convert.readers.sources import Gguf
from eagle3_convert.roles import names_a_drafter
from eagle3_gguf.drafters.registry import drafts_for_itself
from eagle3_gguf.models.general import general_drafters_for
from eagle3_gguf.models.inventory import CHECKPOINT, StoredModel, stored_models
from eagle3_gguf.models.known import KnownTarget, known_by_shape, pack_of
from eagle3_gguf.models.origins import DRAFTER, MODEL
from eagle3_gguf.models.pass_size import bytes_read
from eagle3_gguf.models.trained import trained_drafter

DAMAGED, EMBEDDING_MODEL = "damaged", "embedding model"


@dataclass(frozen=True)
class ListedModel:
    """A row of the `list` command."""

    name: str  # what rm takes and, for a model, what -m takes
    kind: str  # model, drafter, checkpoint, embedding model or damaged
    size: int  # in bytes
    owner: str  # eagle3-gguf if rm can remove it, and otherwise the store that it is in
    path: Path  # Giving this as a model loads it with no network.
    drafter: str | None = None  # for a model, the drafter that it gets by default, if any


def local_models() -> list[ListedModel]:
    """Returns the targets that can run with no download or conversion. Of those of one name, ours wins."""
    return _targets_among(list_stored())


def _targets_among(rows: list[ListedModel]) -> list[ListedModel]:
    found: dict[str, ListedModel] = {}
    for each in rows:
        if each.kind == MODEL:
            found.setdefault(each.name, each)
    return list(found.values())


def local_models_with_drafters() -> list[tuple[ListedModel, Path | None]]:
    """Pairs each of `local_models` with its default drafter, if that came from the model's own repository.

    A run finds that drafter by the repository, which the model's path alone does not give. Nor does the path
    give a Modelfile, so the warning about one comes from here.
    """
    rows = list_stored()
    drafters, targets = {each.name: each.path for each in rows if each.kind == DRAFTER}, _targets_among(rows)
    ollama_models = {model.name: model for model in reversed(ollama.models())}  # The first store wins.
    for each in targets:
        if each.owner == ollama.OLLAMA and (model := ollama_models.get(each.name)):
            ollama.warn_of_unused_messages(model)
    return [(each, drafters.get(each.drafter or "")) for each in targets]


def list_stored() -> list[ListedModel]:
    """Returns the models, drafters and checkpoints in our cache and in other programs' stores."""
    stored, rows = stored_models(), []
    for each in stored:
        kind, drafter = _examine(each, stored)
        rows.append(ListedModel(each.name, kind, each.size, each.owner, each.path, drafter))
    return rows


def kind_of_gguf(gguf: Gguf) -> str:
    """Returns whether a GGUF holds a model, a drafter or an embedding model."""
    if names_a_drafter(gguf):
        return DRAFTER
    header, key = gguf.header, gguf.header.architecture
    embeds = header.get(f"{key}.pooling_type") or header.get(f"{key}.attention.causal") is False
    return EMBEDDING_MODEL if embeds else MODEL


def _examine(model: StoredModel, stored: list[StoredModel]) -> tuple[str, str | None]:
    """Returns the kind of a stored model, and its drafter."""
    if model.kind == CHECKPOINT:
        return CHECKPOINT, None
    gguf = Gguf(model.name, str(model.path))
    try:
        kind = kind_of_gguf(gguf)
        if model.kind == DRAFTER:
            return DRAFTER, None
        return kind, _default_drafter(gguf, model, stored) if kind == MODEL else None
    except Eagle3Error:
        return DAMAGED, None


def _default_drafter(target: Gguf, model: StoredModel, stored: list[StoredModel]) -> str | None:
    """Describes the drafter that `find_default_drafter` would try first, without fetching it."""
    if trained_drafter(model.path):
        return "the drafter that you trained"
    if drafts_for_itself(target.header):
        return "the model's own MTP head"
    if sidecar := _sidecar(model, stored):
        return sidecar
    known = [each for each in known_by_shape(target) if _is_known_as(each, target, model)]
    general = general_drafters_for(bytes_read(target.header, 1))
    if general and (not known or known[0].general_is_faster):
        return f"the small model {general[0].name}"
    if known:
        return f"the published drafter {known[0].published}" if known[0].published else "the bundled drafter"
    return None


def _is_known_as(known: KnownTarget, target: Gguf, model: StoredModel) -> bool:
    if not known.published:
        return Pack(pack_of(known.target)).is_for(GgufRows(model.path, target.header))
    if model.origin and model.origin.source:  # A checkpoint is known by its id alone.
        return model.hub_name is not None and model.hub_name.id.lower() == known.target.lower()
    return known.is_named_by(target)


def _sidecar(model: StoredModel, stored: list[StoredModel]) -> str | None:
    """Returns the name of the best drafter that has been downloaded from a model's own repository."""
    if (name := model.hub_name) is None or not name.is_file:
        return None
    siblings = {each.hub_name.path: each for each in stored if each.hub_name and each.hub_name.id == name.id}
    for mark in DRAFTER_MARKS:
        file = best_sidecar(siblings, name.path, mark, None)
        if file and _examine(siblings[file], [])[0] == DRAFTER:
            return siblings[file].name
    return None
