"""Finds the models that Ollama has pulled or created. Its store is only ever read.

A store has a manifest at manifests/HOST/NAMESPACE/MODEL/TAG, which lists layers by their SHA-256 hashes. Each
layer is a file named blobs/sha256-HASH, and the model's layer is a GGUF.
"""

import logging
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import paths_matching, read_json_object

OLLAMA = "Ollama"
SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # the store of Ollama's system service on Linux

_REGISTRY, _LIBRARY, _LATEST, _HUB = "registry.ollama.ai", "library", "latest", "hf.co"
_SAME_HOSTS = {"ollama.com": _REGISTRY, "ollama.ai": _REGISTRY, "huggingface.co": _HUB}
_LAYER_TYPE = "application/vnd.ollama.image."
_SHA256 = re.compile("[0-9a-f]{64}")

_Key = tuple[str, str, str, str]  # the host, namespace, model and tag, in lower case

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OllamaModel:
    """A manifest in one of Ollama's stores."""

    manifest: Path

    @property
    def name(self) -> str:
        """Returns the name as `ollama list` shows it."""
        host, namespace, model, tag = self.manifest.parts[-4:]
        prefix = f"{host}/{namespace}/".removeprefix(f"{_REGISTRY}/{_LIBRARY}/").removeprefix(f"{_REGISTRY}/")
        return f"{prefix}{model}:{tag}"

    @property
    def key(self) -> _Key:
        host, namespace, model, tag = (part.lower() for part in self.manifest.parts[-4:])
        return _SAME_HOSTS.get(host, host), namespace, model, tag

    def layers(self, *kinds: str) -> list[str]:
        """Returns the digests of the layers of these kinds."""
        listed = read_json_object(self.manifest).get("layers")
        types = [_LAYER_TYPE + kind for kind in kinds]
        layers = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        return [str(layer.get("digest")) for layer in layers if layer.get("mediaType") in types]

    def gguf(self) -> Path:
        """Returns the model's GGUF, and refuses a model that is more or less than that one file."""
        if len(digests := self.layers("model")) != 1:
            raise Eagle3Error(
                f"Ollama's {self.name} is not stored as one GGUF; it may be a cloud model or in safetensors. "
                "Pass a GGUF of it, or its Hugging Face id."
            )
        if self.layers("adapter"):
            raise Eagle3Error(
                f"Ollama's {self.name} has a LoRA adapter, which cannot be applied here. "
                "Merge the adapter with llama-export-lora, and pass that GGUF."
            )
        if (blob := _blob(self.manifest.parents[4], digests[0].removeprefix("sha256:"))) is None:
            raise Eagle3Error(
                f"The weights of Ollama's {self.name} are missing from {self.manifest.parents[4]}, or "
                f"cannot be read. Check its permissions, or run: ollama pull {self.name}"
            )
        return blob


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(os.path.expanduser(chosen))]
    return [Path(os.path.expanduser("~/.ollama/models")), SERVICE_STORE]


def _blob(store: Path, sha256: str) -> Path | None:
    path = store / "blobs" / f"sha256-{sha256}"
    return path if _SHA256.fullmatch(sha256) and os.access(path, os.R_OK) else None


def blob_with_hash(sha256: str) -> Path | None:
    """Returns the file that has this hash, under whatever name Ollama got it."""
    return next(filter(None, (_blob(store, sha256) for store in _stores())), None)


def models() -> list[OllamaModel]:
    manifests = (path for store in _stores() for path in paths_matching(store, "manifests/*/*/*/*"))
    return [OllamaModel(path) for path in manifests if os.path.isfile(path)]


def _key_of(name: str) -> _Key | None:
    """Fills in the parts that a name leaves out. It may also be the address of the model's page."""
    *before, last = re.sub(r"^https?:/+(www\.)?", "", name.lower()).removesuffix("/").split("/")
    model, _, tag = last.partition(":")
    has_host = len(before) == 2 or before[:1] in (["ollama.com"], ["ollama.ai"], [_REGISTRY])
    host = before.pop(0) if has_host else _REGISTRY
    if len(before) > 1:
        return None
    return _SAME_HOSTS.get(host, host), before[0] if before else _LIBRARY, model, tag or _LATEST


def names_its_registry(name: str) -> bool:
    """Tells whether a name starts with Ollama's own host, and so is not one of Hugging Face's."""
    return re.match(r"(https?:/+)?(www\.|registry\.)?ollama\.(com|ai)/", name, re.IGNORECASE) is not None


def find_model(name: str) -> OllamaModel | None:
    """Returns the model that `ollama run` would start under this name, if Ollama has it."""
    key = _key_of(name)
    return next((model for model in models() if model.key == key), None)


def find_pulled_from_hub(repo_id: str, tag: str | None) -> OllamaModel | None:
    """Returns Ollama's copy of a Hugging Face repository, with this tag or, if there is none, with any."""
    if exact := find_model(f"{_HUB}/{repo_id}:{tag or _LATEST}"):
        return exact
    wanted = (_HUB, *repo_id.lower().split("/"))
    return None if tag else next((model for model in models() if model.key[:3] == wanted), None)


def use(model: OllamaModel) -> Path:
    """Returns a model's GGUF, and tells the user that it is Ollama's."""
    _announce(model, path := model.gguf())
    return path


@cache  # One command may locate its model several times.
def _announce(model: OllamaModel, path: Path) -> None:
    logger.info("Using Ollama's %s: %s", model.name, path)
    warn_of_unused_messages(model)


def warn_of_unused_messages(model: OllamaModel) -> None:
    if model.layers("system", "messages"):
        logger.warning(
            "The system message and any other messages in the Modelfile of %s are not used. "
            "To see them, run: ollama show --modelfile %s", model.name, model.name,
        )  # fmt: skip
