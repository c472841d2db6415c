"""Tells drafters from targets, and catches one that is given in the other's place."""

from eagle3_convert.drafters.detection import holds_dspark, is_drafter
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.formats import DRAFTER_ARCHITECTURES
from eagle3_convert.readers.sources import Gguf, Source
from eagle3_convert.targets.mtp import is_only_a_head


def names_a_drafter(source: Source) -> bool:
    """Tells whether the source is a drafter or an MTP head, which cannot run without a target."""
    if isinstance(source, Gguf):
        return source.header.architecture in DRAFTER_ARCHITECTURES or is_only_a_head(source.header)
    return is_drafter(source.config)


def holds_a_drafter(source: Source) -> bool:
    """Tells whether the source is a drafter, or a full checkpoint that includes a DSpark drafter."""
    return names_a_drafter(source) or (not isinstance(source, Gguf) and holds_dspark(source.config))


def check_roles(
    target: Source, drafter: Source | None, target_flag: str, drafter_flag: str, *, any_model: bool = False
) -> None:
    """Refuses a drafter that is given as the target, or the reverse, before any weights are fetched.

    The two flags are the arguments' names, for the message. With `any_model`, a full model may draft too.
    """
    wrong_drafter = drafter is not None and not holds_a_drafter(drafter)
    if names_a_drafter(target):
        cause = "The arguments are swapped: " if wrong_drafter else ""
        raise Eagle3Error(
            f"{cause}{target.argument} is a drafter, not a target. "
            f"Give it as {drafter_flag}, and the model that it was trained for as {target_flag}."
        )
    if drafter is not None and wrong_drafter and not any_model:
        raise Eagle3Error(
            f"{drafter.argument} is not an EAGLE-3 drafter, nor a block drafter or a Gemma 4 assistant. "
            f"Give a full model as {target_flag}, and a drafter trained for it as {drafter_flag}."
        )
