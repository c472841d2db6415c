"""The targets that get a drafter without being given one."""

import re
from dataclasses import dataclass
from pathlib import Path

from eagle3_convert.readers.sources import Gguf, Source


def pack_of(target: str) -> Path:
    """Returns the path of the bundled drafter for a target's Hugging Face id."""
    return Path(__file__).parents[1] / "data" / f"{target.partition('/')[2]}.eagle3-pack"


@dataclass(frozen=True)
class KnownTarget:
    """A model for which a drafter is bundled or published."""

    target: str  # its Hugging Face id
    width: int
    layers: int
    published: str | None = None  # its drafter's Hugging Face id, or None if the drafter is bundled
    other_names: tuple[str, ...] = ()  # the names that its makers' own GGUFs give it
    general_is_faster: bool = False  # whether a general drafter has measured faster than its own

    @property
    def name(self) -> str:
        return self.target.partition("/")[2]

    def is_named_by(self, target: Source) -> bool:
        """Returns whether the target's metadata or id names this model. Its file's name is ignored."""
        if isinstance(target, Gguf):
            # Converters take the name from the model's card or folder, so most fine-tunes get their own.
            name = target.header.text("general.name")
            owner = self.target.partition("/")[0]
            return _plain(name) in map(_plain, (self.name, owner + self.name, *self.other_names))
        if isinstance(target.place, Path) or target.subfolder:
            return False
        return target.place.id.lower() == self.target.lower()


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9.]", "", name.lower())


def _qwen3(size: str, width: int, layers: int) -> KnownTarget:
    names = tuple(f"Qwen3 {size} {end}" for end in ("Instruct", "Instruct Awq", "Awq Compatible Instruct"))
    return KnownTarget(f"Qwen/Qwen3-{size}", width, layers, f"AngelSlim/Qwen3-{size}_eagle3", names)


KNOWN_TARGETS = (
    KnownTarget("HuggingFaceTB/SmolLM2-135M-Instruct", 576, 30),
    KnownTarget("HuggingFaceTB/SmolLM2-360M-Instruct", 960, 32),
    KnownTarget("HuggingFaceTB/SmolLM2-1.7B-Instruct", 2048, 24, general_is_faster=True),
    _qwen3("1.7B", 2048, 28),
    _qwen3("4B", 2560, 36),
    _qwen3("8B", 4096, 36),
    _qwen3("14B", 5120, 40),
    _qwen3("32B", 5120, 64),
    KnownTarget(
        "meta-llama/Llama-3.1-8B-Instruct", 4096, 32, "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3",
        ("Meta Llama 3.1 8B Instruct",),
    ),
)  # fmt: skip


def known_by_shape(target: Source) -> list[KnownTarget]:
    """Returns the known targets of the same width and depth. It reads no weights, and never fails."""
    if isinstance(target, Gguf):
        header = target.header
        shape = [header.get(f"{header.architecture}.{key}") for key in ("embedding_length", "block_count")]
    else:
        shape = [target.config.get(key) for key in ("hidden_size", "num_hidden_layers")]
    return [known for known in KNOWN_TARGETS if [known.width, known.layers] == shape]
