"""Does the work of the `rm` command, which removes only what we converted or downloaded ourselves."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers import ollama
from eagle3_convert.readers.downloads import remove_downloads, sweep_interrupted
from eagle3_convert.readers.gguf_header import split_names
from eagle3_convert.readers.hub_names import HubName, has_tag, parse_hub_name
from eagle3_convert.readers.snapshots import CHECKPOINT_WEIGHTS, is_of_revision
from eagle3_convert.readers.stores import HUGGING_FACE
from eagle3_gguf.models.cache import sweep_cache
from eagle3_gguf.models.inventory import CHECKPOINT, OURS, StoredModel, stored_models
from eagle3_gguf.models.origins import forget_origin


@dataclass(frozen=True)
class Removal:
    """The result of `remove`."""

    removed: list[tuple[StoredModel, int]]  # each with the size that it had
    kept: list[StoredModel]  # what the names also match, but belongs to other programs


def remove(names: Sequence[str], *, checkpoint_only: bool = False) -> Removal:
    """Removes what is ours of the named models, and the drafters that were made for those very files.

    With `checkpoint_only`, it removes only the downloaded weights, and the conversions stay. If any name
    matches nothing of ours, nothing is removed.
    """
    sweep_cache()
    sweep_interrupted()
    stored, matched = stored_models(), list[StoredModel]()
    for name in names:
        found = _matches(name, stored, checkpoint_only)
        if not any(each.owner == OURS for each in found):
            raise _nothing_to_remove(name, found, checkpoint_only)
        matched += found
    ours = [each for each in matched if each.owner == OURS]
    targets = {os.path.realpath(each.path) for each in ours}
    ours += [each for each in stored if each.origin and each.origin.target in targets]
    removed = [(each, each.size) for each in dict.fromkeys(ours)]
    try:
        for each, _ in removed:
            if each.origin:
                each.path.unlink(missing_ok=True)
                forget_origin(each.path)
        remove_downloads({file for each in ours if not each.origin for file in each.files})
    except OSError as error:
        raise Eagle3Error(
            f"Cannot remove {error.filename}: {error.strerror}. "
            "Check its permissions, and close any program that uses it."
        ) from error
    return Removal(removed, [each for each in dict.fromkeys(matched) if each.owner != OURS])


def why_it_is_kept(model: StoredModel) -> str:
    """Returns a sentence on whose a model is, and one on how to remove it there."""
    if model.owner == ollama.OLLAMA:
        return f"{model.name} belongs to Ollama. To remove it, run: ollama rm {model.name}"
    if model.owner == HUGGING_FACE and model.hub_name:
        return (
            f"{model.name} is in the Hugging Face cache, where another program may use it. "
            f"To remove the whole repository, run: hf cache rm model/{model.hub_name.id}"
        )
    return f"{model.name} belongs to {model.owner}. Remove it there, or delete {model.path}"


def _nothing_to_remove(name: str, found: list[StoredModel], checkpoint_only: bool) -> Eagle3Error:
    if found:
        return Eagle3Error(f"Nothing was removed. {why_it_is_kept(found[0])}")
    wanted = "downloaded checkpoint" if checkpoint_only else "cached model"
    return Eagle3Error(f"Nothing was removed: no {wanted} is named {name!r}. See `eagle3-gguf list`.")


def _matches(name: str, stored: list[StoredModel], checkpoint_only: bool) -> list[StoredModel]:
    hub_name, in_ollama = parse_hub_name(name), ollama.find_model(name)
    if hub_name and hub_name.names_main:
        hub_name = replace(hub_name, revision="main")  # With no revision, every one would match.
    if checkpoint_only and hub_name:
        hub_name = replace(hub_name, tag=None)  # All conversions come from the same checkpoint.
    found = [
        each
        for each in stored
        if name == each.name
        or _is_at_path(each, name)
        or (hub_name and _is_within(each, hub_name))
        or (in_ollama and each.owner == ollama.OLLAMA and each.name == in_ollama.name)
    ]
    found = [
        _narrowed(each, hub_name, checkpoint_only) if each.kind == CHECKPOINT else each for each in found
    ]
    return [each for each in found if each.files and (each.kind == CHECKPOINT or not checkpoint_only)]


def _is_at_path(model: StoredModel, name: str) -> bool:
    """Tells whether a name is a model's path, or that of the checkpoint folder that it was converted from."""
    path = os.path.expanduser(name)
    if os.path.abspath(path) == os.path.abspath(model.path) or (model.origin and name == model.path.name):
        return True
    if not name or model.origin is None or model.hub_name:
        return False
    folder, _, tag = model.origin.source.rpartition(":")
    return os.path.realpath(path[: -len(tag) - 1] if path.upper().endswith(f":{tag}") else path) == folder


def _is_within(model: StoredModel, wanted: HubName) -> bool:
    """Tells whether a model is of the wanted repository, and has each other part that the name gives."""
    if (name := model.hub_name) is None or name.id.lower() != wanted.id.lower():
        return False
    if wanted.revision and not any(is_of_revision(each, name.id, wanted.revision) for each in model.commits):
        return False
    if wanted.tag and not (has_tag(name.path, wanted.tag) if name.is_file else name.tag == wanted.tag):
        return False
    if wanted.is_file:
        return name.path == split_names(wanted.path)[0]
    return not wanted.path or model.kind == CHECKPOINT or f"{name.path}/".startswith(f"{wanted.path}/")


def _narrowed(checkpoint: StoredModel, wanted: HubName | None, only_weights: bool) -> StoredModel:
    """Returns a checkpoint with only the files of the wanted revision and subfolder."""
    files = []
    for file in checkpoint.files:
        commit, _, inside = file.relative_to(checkpoint.path / "snapshots").as_posix().partition("/")
        is_wanted = wanted is None or (
            is_of_revision(commit, wanted.id, wanted.revision)
            and inside.startswith(f"{wanted.path}/" if wanted.path else "")
        )
        if is_wanted and (inside.endswith(CHECKPOINT_WEIGHTS) or not only_weights):
            files.append(file)
    return replace(checkpoint, files=tuple(files))
