"""The EAGLE-3 drafter, which takes one pass for each depth."""

from eagle3_convert.eagle3.wiring import Wiring
from eagle3_gguf.config.limits import DEFAULT_DRAFT_WINDOW
from eagle3_gguf.drafters.eagle3.context import Eagle3Context
from eagle3_gguf.drafters.eagle3.graph import Eagle3GraphContext
from eagle3_gguf.drafters.kind import DrafterSizes
from eagle3_gguf.drafters.protocol import Drafter
from eagle3_gguf.drafters.stepping import SteppingDrafter, context_sizes, lanes_per_slot
from eagle3_gguf.graph.model import GraphModel
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext


class Eagle3Drafter(SteppingDrafter[Eagle3Context]):
    """A stepping drafter on llama.cpp's graphs, which applies the sliding window that its file asks for."""

    def __init__(self, context: Eagle3Context, *, width: int = 1, window: int = DEFAULT_DRAFT_WINDOW) -> None:
        super().__init__(context, width=width, window=window, sliding_window=context.wiring.sliding_window)


def make_eagle3_drafter(
    model: LlamaModel | GraphModel, target: TargetContext, sizes: DrafterSizes
) -> Drafter:
    if isinstance(model, GraphModel):  # Its masks apply any sliding window.
        ours = Eagle3GraphContext(model, target, **context_sizes(sizes))
        return SteppingDrafter(ours, width=sizes.width, window=sizes.window, selects_rows=True)
    lanes = lanes_per_slot(sizes.width, Wiring.read(model.header).sliding_window)
    context = Eagle3Context(model, target, **context_sizes(sizes, lanes))
    return Eagle3Drafter(context, width=sizes.width, window=sizes.window)
