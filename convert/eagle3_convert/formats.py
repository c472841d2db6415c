"""The table of drafter formats. A new kind of drafter is a new package with a row here."""

from eagle3_convert.assistant.drafter_format import ASSISTANT_FORMAT
from eagle3_convert.block.drafter_format import BLOCK_FORMAT
from eagle3_convert.drafters.drafter_format import DrafterFormat
from eagle3_convert.eagle3.drafter_format import EAGLE3_FORMAT
from eagle3_convert.readers.sources import Checkpoint

# The keys are GGUF architectures.
DRAFTER_FORMATS = {row.architecture: row for row in (EAGLE3_FORMAT, BLOCK_FORMAT, ASSISTANT_FORMAT)}
DRAFTER_ARCHITECTURES = tuple(DRAFTER_FORMATS)


def format_of_checkpoint(checkpoint: Checkpoint) -> DrafterFormat:
    """Returns the format of a drafter's checkpoint.

    One that no row recognises goes to EAGLE-3's, whose refusal says what it is and what is supported.
    """
    return next((row for row in DRAFTER_FORMATS.values() if row.recognises(checkpoint)), EAGLE3_FORMAT)
