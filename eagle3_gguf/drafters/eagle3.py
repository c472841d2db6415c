"""The EAGLE-3 drafter: one layer that reads three of the target's taps, and then its own state."""

from eagle3_convert.wiring import Wiring
from eagle3_gguf.drafters.kind import Kind, Sizes
from eagle3_gguf.drafters.stepping import SteppingDrafter, context_sizes, lanes_for_a_slot
from eagle3_gguf.llama import preflight
from eagle3_gguf.llama.context import Eagle3Context, TargetContext
from eagle3_gguf.llama.model import Model
from eagle3_gguf.settings import DEFAULT_DRAFT_WINDOW


class Eagle3Drafter(SteppingDrafter[Eagle3Context]):
    def __init__(self, context: Eagle3Context, *, width: int = 1, window: int = DEFAULT_DRAFT_WINDOW) -> None:
        super().__init__(context, width=width, window=window, sliding_window=context.wiring.sliding_window)


def _make(model: Model, target: TargetContext, sizes: Sizes) -> Eagle3Drafter:
    lanes = lanes_for_a_slot(sizes.width, Wiring.read(model.header).sliding_window)
    context = Eagle3Context(model, target, **context_sizes(sizes, lanes))
    return Eagle3Drafter(context, width=sizes.width, window=sizes.window)


KIND = Kind(
    recognises=lambda header, _: header.architecture == "eagle3",
    check=preflight.check_target,
    taps=preflight.drafter_taps,
    make=_make,
    spec_type=lambda _: "draft-eagle3",
    # A drafter from our trainer says how long its texts were.
    window=lambda model: model.header.count("draft_window", 0) or DEFAULT_DRAFT_WINDOW,
)
