"""This module holds the settings of a training run and the shape of its drafter. It does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.writers.writer import check_output_type
from eagle3_gguf.config.limits import MAX_INT32, MAX_SEED, MAX_THREADS, check_optional, check_range
from eagle3_gguf.text.prompt_files import PromptCase

DEFAULT_WIDTH = 576
DEFAULT_VOCABULARY = 24576
MAX_TEXT = 4096  # in tokens. Attention's memory grows with the square of the length.
_MAX_MINUTES = 1e6
_MAX_WIDTH = 8192
_WIDTH_STEP = 64


@dataclass(frozen=True)
class Recipe:
    """The flags of `train`. The budgets are totals over all runs that resume one another.

    Its `repr` is hashed into the name of an unfinished fit, so renaming the class or changing its fields
    would orphan saved fits.
    """

    collect_minutes: float = 30.0
    fit_minutes: float = 20.0
    disk_gb: float = 10.0
    epochs: float = 5.0
    ctx_size: int = 1216
    max_tokens: int = 192
    width: int | None = None
    vocabulary: int | None = None
    outtype: str = "q4_0"
    seed: int = 0
    # This is the learning rate with --init. It is left out of the `repr`, and so of a saved fit's name.
    adapting_rate: float = field(default=0.01, repr=False)

    def __post_init__(self) -> None:
        check_range("--collect-minutes", self.collect_minutes, 0.0, _MAX_MINUTES)
        check_range("--fit-minutes", self.fit_minutes, 0.0, _MAX_MINUTES)
        check_range("--disk-gb", self.disk_gb, 0.001, 1e6)
        check_range("--epochs", self.epochs, 0.01, 1000.0)
        check_range("The context size (-c)", self.ctx_size, 32, MAX_TEXT)
        check_range("The longest answer (-n)", self.max_tokens, 8, MAX_TEXT)
        check_optional("--width", self.width, _WIDTH_STEP, _MAX_WIDTH)
        check_optional("--vocabulary", self.vocabulary, 32, MAX_INT32)
        check_range("--seed", self.seed, 0, MAX_SEED)
        check_output_type(self.outtype)
        if self.width and self.width % _WIDTH_STEP:
            raise Eagle3Error(f"--width is {self.width}. Give a multiple of {_WIDTH_STEP}.")


@dataclass(frozen=True)
class Hardware:
    """The hardware settings of a run. They are not in `Recipe`, so a run may resume on other hardware."""

    threads: int | None = None
    n_gpu_layers: int | None = None  # the target's layers to offload; None for as many as fit
    device: str = "auto"  # the torch device for the fit

    def __post_init__(self) -> None:
        check_optional("The thread count (-t)", self.threads, -1, MAX_THREADS)
        check_optional("The number of GPU layers (-ngl)", self.n_gpu_layers, -1, MAX_INT32)


@dataclass(frozen=True)
class Measuring:
    """The settings for timing a new drafter against the default. They play no part in a saved fit's name."""

    minutes: float = 2.0
    spare_prompts: Sequence[PromptCase] = ()  # These are used if too few of the user's own are held out.

    def __post_init__(self) -> None:
        check_range("--measure-minutes", self.minutes, 0.0, _MAX_MINUTES)


@dataclass(frozen=True)
class Shape:
    """The dimensions and the options of a drafter's layer."""

    width: int
    feature_width: int  # the width of all the taps' hidden states together
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    # The base is so large that over half of a head's channels hardly rotate, and can match a token at any
    # distance.
    rope_base: float = 1e8
    norm_epsilon: float = 1e-5
    norm_before_residual: bool = True
    norm_before_fc: bool = True

    @classmethod
    def new(cls, target_width: int, taps: int, width: int | None) -> "Shape":
        """Returns the shape of a new drafter.

        By default it is narrow whatever the target's width: with an hour's data, a wider layer only costs
        more.
        """
        if width and width > target_width:
            raise Eagle3Error(
                f"--width is {width}, and the target's is {target_width}. Give no more than that."
            )
        width = width or min(DEFAULT_WIDTH, target_width)
        head_size = 128 if width >= 256 else 64
        heads = max(2, width // 256 * 2)
        return cls(width, taps * target_width, 2 * width, heads, heads, head_size)


def choose_taps(layers: int) -> list[int]:
    """Returns an early, a late and the last layer, as the taps of a new drafter.

    Their inputs encode the token, its context, and nearly the prediction. llama-server can read no later one.
    """
    return [min(2, layers - 1), 3 * layers // 4, layers - 1]
