"""The EAGLE-3 drafter: one layer that reads three of the target's taps, and then its own state."""

from eagle3_convert.eagle3.wiring import Wiring
from eagle3_gguf.config.limits import DEFAULT_DRAFT_WINDOW
from eagle3_gguf.drafters.eagle3.checks import check_eagle3_target, eagle3_taps
from eagle3_gguf.drafters.eagle3.context import Eagle3Context
from eagle3_gguf.drafters.kind import DrafterKind, DrafterSizes
from eagle3_gguf.drafters.stepping import SteppingDrafter, context_sizes, lanes_for_a_slot
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext


class Eagle3Drafter(SteppingDrafter[Eagle3Context]):
    def __init__(self, context: Eagle3Context, *, width: int = 1, window: int = DEFAULT_DRAFT_WINDOW) -> None:
        super().__init__(context, width=width, window=window, sliding_window=context.wiring.sliding_window)


def _make(model: LlamaModel, target: TargetContext, sizes: DrafterSizes) -> Eagle3Drafter:
    lanes = lanes_for_a_slot(sizes.width, Wiring.read(model.header).sliding_window)
    context = Eagle3Context(model, target, **context_sizes(sizes, lanes))
    return Eagle3Drafter(context, width=sizes.width, window=sizes.window)


KIND = DrafterKind(
    recognises=lambda header, _: header.architecture == "eagle3",
    check=check_eagle3_target,
    taps=eagle3_taps,
    make=_make,
    spec_type=lambda _: "draft-eagle3",
    # A drafter from our trainer says how long its texts were.
    window=lambda model: model.header.count("draft_window", 0) or DEFAULT_DRAFT_WINDOW,
)
