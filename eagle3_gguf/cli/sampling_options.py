"""The flag groups for the samplers, in llama.cpp's spelling."""

from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from eagle3_gguf.cli.options import N_PREDICT_FLAG, SEED_FLAG, Temperature
from eagle3_gguf.config.limits import check_max_tokens
from eagle3_gguf.config.sampling import PENALTY_WINDOW, ExtraSampling, Sampling
from eagle3_gguf.config.stored_sampling import stored_sampling
from eagle3_gguf.decoding.stopping import StoppingText

if TYPE_CHECKING:
    from eagle3_gguf.engine import Engine


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The flags that choose an answer's tokens and end it."""

    temperature: Temperature = Sampling.temperature
    top_k: Annotated[int, Option("--top-k", help="Keep the K likeliest tokens; 0 keeps all.")] = (
        Sampling.top_k
    )
    top_p: Annotated[
        float, Option("--top-p", help="Keep the likeliest tokens up to this total probability; 1 keeps all.")
    ] = Sampling.top_p
    min_p: Annotated[
        float, Option("--min-p", help="Drop tokens below this fraction of the top probability; 0 keeps all.")
    ] = Sampling.min_p
    repeat_penalty: Annotated[
        float, Option("--repeat-penalty", help=f"Penalty on the last {PENALTY_WINDOW} tokens; 1 is none.")
    ] = Sampling.repeat_penalty
    seed: Annotated[int | None, Option(*SEED_FLAG, help="Seed for sampling. [default: random]")] = None
    stop: Annotated[
        list[str] | None, Option("--stop", help="End the answer before this text. May be repeated.")
    ] = None
    max_tokens: Annotated[
        int | None,
        Option(*N_PREDICT_FLAG, "--predict", help="The most tokens in an answer. [default: no limit]"),
    ] = None

    top_n_sigma: Annotated[
        float,
        Option(
            "--top-n-sigma",
            "--top-nsigma",
            help="Keep logits within N standard deviations of the top; -1 is off.",
        ),
    ] = Sampling.top_n_sigma
    xtc_probability: Annotated[
        float, Option(help="The chance that XTC removes the likeliest tokens; 0 is off.")
    ] = Sampling.xtc_probability
    xtc_threshold: Annotated[
        float, Option(help="XTC removes all tokens above this probability but the least likely.")
    ] = Sampling.xtc_threshold
    dry_multiplier: Annotated[
        float, Option(help="DRY's penalty on a token that would extend a repetition; 0 is off.")
    ] = Sampling.dry_multiplier
    dry_base: Annotated[
        float, Option(help="DRY's penalty grows by this factor with each repeated token.")
    ] = Sampling.dry_base
    dry_allowed_length: Annotated[int, Option(help="DRY allows repetitions of this many tokens.")] = (
        Sampling.dry_allowed_length
    )
    dry_penalty_last_n: Annotated[
        int, Option(help="How many of the last tokens DRY searches; -1 is all.")
    ] = Sampling.dry_penalty_last_n
    dry_sequence_breakers: Annotated[
        list[str] | None,
        Option(
            "--dry-sequence-breaker",
            help='Text that ends a repetition for DRY, or none. May be repeated. [default: \\n : " *]',
        ),
    ] = None
    gguf_sampling: Annotated[
        bool,
        Option(
            "--gguf-sampling",
            help="Use the sampling defaults stored in the GGUF, for flags that are not given.",
        ),
    ] = False
    # Typer fills this in, and finds it only by this exact type. It is None for a Python caller.
    command_line: Context = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        """Refuses bad values at once. `Engine` would refuse them only after the models had loaded."""
        self.to_sampling()
        check_max_tokens(self.max_tokens)
        StoppingText(self.stop or ())

    def to_sampling(self) -> Sampling:
        breakers = list(Sampling.dry_sequence_breakers if self.dry_sequence_breakers is None else ())
        for text in self.dry_sequence_breakers or ():
            breakers = [] if text == "none" else [*breakers, text.replace("\\n", "\n")]
        return Sampling.among(vars(self) | {"dry_sequence_breakers": breakers})

    def given(self, group: Any) -> set[str]:
        """Returns the fields of a flag group that the user set, even if only to their defaults."""

        def is_typed(name: str) -> bool:
            source = self.command_line.get_parameter_source(name) if self.command_line else None
            return source is not None and source.name != "DEFAULT"

        return {
            each.name
            for each in fields(group)
            if is_typed(each.name) or getattr(group, each.name) != each.default
        }

    def generate_arguments(self, engine: "Engine") -> dict[str, Any]:
        """Returns these flags as the keywords of `engine.generate`."""
        header = engine.prompter.model.header
        stored = stored_sampling(header, Sampling, given=self.given(self)) if self.gguf_sampling else {}
        return asdict(self.to_sampling()) | stored | {"stop": self.stop, "max_tokens": self.max_tokens}


@dataclass(frozen=True, kw_only=True)
class ExtraSamplingOptions:
    """The flags for the samplers that only the server has."""

    typical_p: Annotated[
        float, Option("--typical", "--typical-p", help="Locally typical sampling; 1 is off.")
    ] = ExtraSampling.typical_p
    mirostat: Annotated[int, Option(help="Mirostat 1 or 2, in place of top-k and top-p; 0 is off.")] = (
        ExtraSampling.mirostat
    )
    mirostat_ent: Annotated[float, Option(help="Mirostat's target entropy.")] = ExtraSampling.mirostat_tau
    mirostat_lr: Annotated[float, Option(help="Mirostat's learning rate.")] = ExtraSampling.mirostat_eta
    presence_penalty: Annotated[
        float, Option(help="Subtracted once from the logit of a token that has appeared.")
    ] = ExtraSampling.presence_penalty
    frequency_penalty: Annotated[
        float, Option(help="Subtracted from a token's logit for each time that it has appeared.")
    ] = ExtraSampling.frequency_penalty
    repeat_last_n: Annotated[
        int, Option(help="How many of the last tokens the penalties count; -1 is all.")
    ] = ExtraSampling.repeat_last_n

    def __post_init__(self) -> None:
        """Refuses bad values before the models load."""
        self.to_extra_sampling()

    def to_extra_sampling(self) -> ExtraSampling:
        return ExtraSampling(
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repeat_last_n=self.repeat_last_n,
            typical_p=self.typical_p,
            mirostat=self.mirostat,
            mirostat_tau=self.mirostat_ent,
            mirostat_eta=self.mirostat_lr,
        )

    def server_defaults(self, common: SamplingOptions, engine: "Engine") -> tuple[Sampling, ExtraSampling]:
        """Returns the settings that a request starts from, given these flags and the common ones."""
        sampling, extra = common.to_sampling(), self.to_extra_sampling()
        if not common.gguf_sampling:
            return sampling, extra
        settings = {"mirostat_ent": "mirostat_tau", "mirostat_lr": "mirostat_eta"}
        given = {settings.get(flag, flag) for flag in common.given(common) | common.given(self)}
        stored = stored_sampling(engine.prompter.model.header, Sampling, ExtraSampling, given=given)
        extra = replace(extra, **{name: value for name, value in stored.items() if hasattr(extra, name)})
        return Sampling.among(vars(sampling) | stored), extra
