"""Reads the settings that block drafters have whatever their backbone, and checks them against a target."""

from dataclasses import dataclass

from eagle3_convert.block.facts import MASK_KEY
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.drafters.taps import GIVEN_RULE, MAX_TAPS, Taps, are_taps
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.weights import Weight
from eagle3_convert.targets.facts import TargetFacts
from eagle3_convert.writers import metadata

REMEDY = "Use a drafter that was trained without it."


@dataclass(frozen=True)
class BlockKeys:
    """The names under which one kind of config stores a block drafter's settings."""

    taps: str
    tap_shift: int  # the number that is added to a listed id to give a tap
    size: str
    mask: str
    most_rows: int  # the largest block size allowed


@dataclass(frozen=True)
class BlockSettings:
    """A block drafter's taps, block size and mask token, and the target that they were checked against."""

    taps: Taps
    size: int
    mask: int  # the id of the token that fills the positions to draft
    vocabulary_size: int
    target: TargetFacts | None

    @classmethod
    def read(
        cls,
        config: CheckpointConfig,
        keys: BlockKeys,
        name: str,
        target: TargetFacts | None,
        overrides: Overrides,
    ) -> "BlockSettings":
        overrides.refuse_norms(name)
        if overrides.taps is not None:
            taps = Taps(tuple(overrides.taps), GIVEN_RULE)
        elif (
            are_taps(ids := config.get(keys.taps))
            and 0 <= min(ids) + keys.tap_shift <= max(ids) + 1 < 1 << 16
        ):
            meaning = "outputs" if keys.tap_shift else "inputs"
            taps = Taps(
                tuple(id + keys.tap_shift for id in ids), f"{keys.taps} is {ids}, read as layer {meaning}"
            )
        else:
            raise config.invalid(keys.taps, f"a list of 1 to {MAX_TAPS} layer numbers")
        vocabulary_size, mask = config.count("vocab_size"), config.get(keys.mask)
        if type(mask) is not int or not 0 <= mask < vocabulary_size:
            raise config.invalid(keys.mask, f"a token's id, under {vocabulary_size}")
        if not 2 <= (size := config.count(keys.size)) <= keys.most_rows:
            raise config.invalid(keys.size, f"from 2 to {keys.most_rows}")
        if target:
            width = config.count("hidden_size")
            target.check_fit(name, width=width, vocabulary_size=vocabulary_size, taps=list(taps.layers))
            # NVIDIA's drafters give 0 for a count that they leave unstated.
            is_stated = config.get("num_target_layers", 0) != 0
            if is_stated and (layers := config.count("num_target_layers")) != target.layers:
                raise target.mismatch(name, f"it expects {layers} layers, not {target.layers}")
        return cls(taps, size, mask, vocabulary_size, target)

    def settings(self) -> Metadata:
        """Returns the GGUF metadata, with keys that lack the architecture's prefix."""
        return {
            "block_size": metadata.count(self.size),
            "target_layers": metadata.integers(self.taps.layers),
            "tap_rule": metadata.text(self.taps.rule),
            "vocab_size": metadata.count(self.vocabulary_size),
            **({"target_block_count": metadata.count(self.target.layers)} if self.target else {}),
        }

    def tokenizer(self) -> Metadata:
        """Returns the target's tokenizer metadata, with the mask token added."""
        return (self.target.tokenizer if self.target else {}) | {MASK_KEY: metadata.count(self.mask)}


def without(config: CheckpointConfig, *keys: str) -> CheckpointConfig:
    """Returns the config with some keys unset."""
    return CheckpointConfig(config.values | dict.fromkeys(keys), config.origin)


def markov_rank(embedding: Weight | None) -> int:
    """Returns the rank of the Markov head from its embedding's shape, since few configs state it.

    An embedding that is missing or misshapen is left for `check_manifest` to report.
    """
    return embedding.shape[-1] if embedding and embedding.shape and embedding.shape[-1] else 1
