"""Converts a drafter of any kind, by finding its target and passing both to the drafter's format."""

from pathlib import Path

from eagle3_convert.drafters.detection import holds_dspark, named_target
from eagle3_convert.drafters.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.formats import format_of_checkpoint
from eagle3_convert.readers.sources import Checkpoint, ModelArgument, Source, locate, require_checkpoint
from eagle3_convert.roles import check_roles
from eagle3_convert.writers.writer import DEFAULT_OUTPUT_TYPE, check_output_type


def convert_drafter(
    source: ModelArgument | Source,
    target: ModelArgument | Source | None,
    output: ModelArgument,
    outtype: str = DEFAULT_OUTPUT_TYPE,
    overrides: Overrides = NO_OVERRIDES,
) -> None:
    """Writes the drafter `source` to `output`.

    Without a `target`, it uses the one that the drafter's config names.
    """
    outtype = check_output_type(outtype)
    checkpoint = require_checkpoint(locate(source, drafter=True))
    target = find_target(checkpoint, target)
    check_roles(target, checkpoint, "--target", "SOURCE")
    format_of_checkpoint(checkpoint).convert(checkpoint, target, Path(output), outtype, overrides)


def find_target(drafter: Checkpoint, target: ModelArgument | Source | None) -> Source:
    """Returns the given target or, failing that, the one that the drafter's checkpoint holds or names."""
    if target is not None:
        return locate(target)
    if holds_dspark(drafter.config):
        return drafter
    if (named := named_target(drafter.config)) is None:
        raise Eagle3Error(
            f"{drafter.config.origin} does not name the model that it drafts for. "
            "Pass that model with --target: a GGUF, a checkpoint folder or a Hugging Face id."
        )
    try:
        return locate(named)
    except Eagle3Error as error:
        raise Eagle3Error(
            f"{drafter.config.origin} names a target; override it with --target. {error}"
        ) from error
