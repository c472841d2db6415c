"""Every kind of drafter. A new one is a new file, and a row here."""

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.mtp import is_only_a_head
from eagle3_gguf.drafters.block import drafter as block
from eagle3_gguf.drafters.eagle3 import drafter as eagle3
from eagle3_gguf.drafters.kind import DrafterKind
from eagle3_gguf.drafters.mtp import drafter as mtp
from eagle3_gguf.drafters.small_model import drafter as small_model
from eagle3_gguf.llama.model import LlamaModel

# The first that recognises a file takes it, and the last takes any.
KINDS = (eagle3.KIND, block.KIND, mtp.KIND, small_model.KIND)


def kind_of_file(header: GgufHeader, *, as_head: bool = False) -> DrafterKind:
    return next(kind for kind in KINDS if kind.recognises(header, as_head or is_only_a_head(header)))


def kind_of(model: LlamaModel) -> DrafterKind:
    return kind_of_file(model.header, as_head=model.has_head)


def drafts_for_itself(target: GgufHeader) -> bool:
    return any(kind.is_held_by(target) for kind in KINDS)
