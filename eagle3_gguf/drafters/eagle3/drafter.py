"""The EAGLE-3 drafter, which takes one pass of its single layer for each depth."""

from eagle3_convert.eagle3.wiring import Wiring
from eagle3_gguf.config.limits import DEFAULT_DRAFT_WINDOW
from eagle3_gguf.drafters.eagle3.context import Eagle3Context
from eagle3_gguf.drafters.kind import DrafterSizes
from eagle3_gguf.drafters.stepping import SteppingDrafter, context_sizes, lanes_per_slot
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext


class Eagle3Drafter(SteppingDrafter[Eagle3Context]):
    """A stepping drafter that applies the sliding window which its file asks for."""

    def __init__(self, context: Eagle3Context, *, width: int = 1, window: int = DEFAULT_DRAFT_WINDOW) -> None:
        super().__init__(context, width=width, window=window, sliding_window=context.wiring.sliding_window)


def make_eagle3_drafter(model: LlamaModel, target: TargetContext, sizes: DrafterSizes) -> Eagle3Drafter:
    lanes = lanes_per_slot(sizes.width, Wiring.read(model.header).sliding_window)
    context = Eagle3Context(model, target, **context_sizes(sizes, lanes))
    return Eagle3Drafter(context, width=sizes.width, window=sizes.window)
