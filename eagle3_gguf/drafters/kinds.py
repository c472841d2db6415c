"""Every kind of drafter. A new one is a new file, and a row here."""

from eagle3_convert.gguf_header import GgufHeader
from eagle3_convert.mtp import is_only_a_head
from eagle3_gguf.drafters import block, eagle3, mtp, small_model
from eagle3_gguf.drafters.kind import Kind
from eagle3_gguf.llama.model import Model

# The first that recognises a file takes it, and the last takes any.
KINDS = (eagle3.KIND, block.KIND, mtp.KIND, small_model.KIND)


def kind_of_file(header: GgufHeader, *, as_head: bool = False) -> Kind:
    return next(kind for kind in KINDS if kind.recognises(header, as_head or is_only_a_head(header)))


def kind_of(model: Model) -> Kind:
    return kind_of_file(model.header, as_head=model.has_head)


def drafts_for_itself(target: GgufHeader) -> bool:
    return any(kind.is_held_by(target) for kind in KINDS)
