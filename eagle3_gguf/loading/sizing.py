"""How large a target's context, cache and passes are."""

import logging
from dataclasses import replace

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.config.limits import DEFAULT_CONTEXT, DEFAULT_DRAFT_WINDOW, MIN_DRAFT_WINDOW
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS
from eagle3_gguf.decoding.planning.plan import MAX_UNCOMPUTED
from eagle3_gguf.decoding.scheduler import Capacity
from eagle3_gguf.drafters.registry import kind_of
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import taps_needing_hook
from eagle3_gguf.system.memory import available_memory

TARGET_BATCH, MAX_TARGET_BATCH = 512, 4096
_BATCH_WITH_ALL_LOGITS = 128
_SPARE_STATES = 2

logger = logging.getLogger(__name__)


def has_choice_of_cache(model: LlamaModel) -> bool:
    """Whether layers with a sliding window could keep only that. Trees and shared prompts need it all."""
    return bool(model.sliding_window) and model.can_roll_back and not model.offloaded


def wants_small_cache(model: LlamaModel, cells: int) -> bool:
    return has_choice_of_cache(model) and cells * model.cache_bytes_per_token > available_memory() / 2


def wanted_context_size(model: LlamaModel, asked: int | None) -> int:
    """None is a modest default, and 0 is the trained length."""
    size = min(model.trained_context, DEFAULT_CONTEXT) if asked is None else asked or model.trained_context
    if size > model.trained_context:
        logger.warning(
            "The model was trained on %d tokens; past that its answers decay.", model.trained_context
        )
    return size


def choose_context_size(model: LlamaModel, asked: int | None, contexts: int = 1) -> int:
    """For a model that is loaded already, and so cannot be fitted. Its cache must hold so many `contexts`."""
    size = wanted_context_size(model, asked)
    # The system grants such a cache and then kills the process that fills it.
    if not model.offloaded and model.can_roll_back and (cells := contexts * size) > DEFAULT_CONTEXT:
        share = model.share_without_window if wants_small_cache(model, cells) else 1
        needed, available = cells * model.cache_bytes_per_token * share, available_memory()
        if needed > available:
            raise Eagle3Error(
                f"A context of {cells} tokens needs about {needed / 1e9:.0f} GB, and "
                f"{available / 1e9:.0f} GB is available. Lower -c{' or -np' * (contexts > 1)}."
            )
    return size


def choose_draft_window(drafter: LlamaModel | None) -> int:
    return max(kind_of(drafter).window(drafter), MIN_DRAFT_WINDOW) if drafter else DEFAULT_DRAFT_WINDOW


def choose_capacity(model: LlamaModel, taps: list[int], parallel: int | None) -> Capacity:
    capacity = Capacity.of(parallel)
    if model.can_roll_back:
        return capacity
    # llama.cpp reorders the rows of recurrent sequences, and the callback can't tell how.
    at_once = 1 if taps_needing_hook(model, taps) else capacity.parallel
    return replace(capacity, parallel=at_once, slots=min(capacity.slots, at_once + _SPARE_STATES))


def most_in_a_chain_pass(model: LlamaModel, depth: int) -> int:
    """One sequence's tokens besides the root. Where a state was restored, some are read again."""
    return depth if model.can_roll_back or not depth else 2 * depth + MAX_UNCOMPUTED + 1


def choose_batch_size(
    model: LlamaModel, taps: list[int], asked: int | None, capacity: Capacity, chain: int
) -> int:
    """Whatever is asked, a pass has room for every sequence's drafts and for a piece of a prompt."""
    least = max(capacity.slots, capacity.parallel * (most_in_a_chain_pass(model, chain) + 1) + 2 * MAX_PASS)
    most = _BATCH_WITH_ALL_LOGITS if model.layers in taps_needing_hook(model, taps) else MAX_TARGET_BATCH
    return max(min(asked or TARGET_BATCH, most), least)
