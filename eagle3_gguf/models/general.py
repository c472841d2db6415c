"""The small pretrained models that draft for any target, and the choice among them."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class GeneralDrafter:
    """A small chat model that drafts for targets which have no drafter of their own."""

    repository: str
    quantisation: str
    # A pass of the target must read at least this many bytes of weights, or the drafts cost too much.
    min_pass_bytes: float
    size: float = 0  # the bytes of its weights, once quantised

    @property
    def name(self) -> str:
        return self.repository.partition("/")[2]

    @property
    def imatrix(self) -> Path:
        """The bundled importance matrix for its quantisation, which `scripts/make_imatrix.py` writes."""
        return Path(__file__).parents[1] / "data" / f"{self.name}-imatrix.npz"


# The largest comes first.
GENERAL_DRAFTERS = (
    GeneralDrafter("HuggingFaceTB/SmolLM2-360M-Instruct", "Q5_0", 4.5e9, 251e6),
    GeneralDrafter("HuggingFaceTB/SmolLM2-135M-Instruct", "Q5_0", 0.75e9, 95e6),
)


def general_drafters_for(pass_bytes: float) -> list[GeneralDrafter]:
    """Returns the models that pay for a target which reads this much for one token, the best first."""
    return [each for each in GENERAL_DRAFTERS if pass_bytes >= each.min_pass_bytes]
