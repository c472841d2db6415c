"""Formats the line of statistics that `generate` and `chat` print after an answer."""

from eagle3_gguf.results import Result

_DEPTHS_SHOWN = 6


def summary(result: Result, ctx_size: int) -> str:
    """Returns the speeds of generation and prefill, the acceptance, and why an answer was cut short."""
    stats = result.stats
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    parts = [
        f"{len(result.tokens)} tokens at {stats.tokens_per_second:.1f} tok/s",
        f"prompt of {result.prompt_tokens}{cached} at {stats.prompt_tokens_per_second:.0f} tok/s",
    ]
    if stats.draft_n:
        by_depth = " ".join(f"{rate:.0%}" for rate in stats.acceptance_by_depth[:_DEPTHS_SHOWN])
        parts.append(f"acceptance length {stats.acceptance_length:.2f} (by depth: {by_depth})")
    if result.finish_reason == "length" and result.prompt_tokens + len(result.tokens) == ctx_size:
        parts.append("the context is full, raise -c for more")
    elif result.finish_reason == "length" and result.reasoning and not result.text:
        parts.append("the token limit came during the reasoning, so raise -n or use --reasoning off")
    return "; ".join(parts)
