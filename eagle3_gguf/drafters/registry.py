"""The table of all kinds of drafter. A new kind is a new folder beside this file, and an entry in `KINDS`."""

from typing import Any

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.mtp import is_only_a_head
from eagle3_gguf.drafters.assistant.kind import ASSISTANT
from eagle3_gguf.drafters.block.kind import BLOCK
from eagle3_gguf.drafters.eagle3.kind import EAGLE3
from eagle3_gguf.drafters.kind import DrafterKind
from eagle3_gguf.drafters.mtp.kind import MTP
from eagle3_gguf.drafters.protocol import DraftModel
from eagle3_gguf.drafters.small_model.kind import SMALL_MODEL

# The first kind that recognises a file takes it, and the last one takes any file.
KINDS: tuple[DrafterKind[Any], ...] = (EAGLE3, BLOCK, ASSISTANT, MTP, SMALL_MODEL)


def kind_of_file(header: GgufHeader, *, as_head: bool = False) -> DrafterKind[Any]:
    """Returns the kind of a drafter's file. `as_head` says that a full model drafts with its MTP head."""
    return next(kind for kind in KINDS if kind.recognises(header, as_head or is_only_a_head(header)))


def kind_of(model: DraftModel) -> DrafterKind[Any]:
    return kind_of_file(model.header, as_head=model.has_head)


def drafts_for_itself(target: GgufHeader) -> bool:
    """Returns whether a target's own file holds a drafter."""
    return any(kind.is_held_by(target) for kind in KINDS)
