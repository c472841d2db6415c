"""Computes OpenAI's `usage` and llama-server's `timings` from sequences."""

from typing import Any

from eagle3_gguf.decoding.sequence import TokenSequence


def usage(sequences: list[TokenSequence], per_prompt: int) -> dict[str, Any]:
    """Returns the token counts. Each prompt has `per_prompt` consecutive sequences, and is counted once."""
    firsts = sequences[::per_prompt]
    prompt_tokens = sum(each.prompt_length for each in firsts)
    generated = sum(len(each.tokens) - each.prompt_length for each in sequences)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": sum(each.tally.cached_tokens for each in firsts)},
    }


def _speeds(prefix: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{prefix}_ms": 1000 * seconds,
        f"{prefix}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{prefix}_per_second": tokens / seconds if seconds else 0.0,
    }


def timings(sequence: TokenSequence) -> dict[str, float]:
    """Returns a sequence's timings so far. As in llama-server, the first token's time counts as prefill."""
    tally = sequence.tally
    prefilled, accepted = sequence.prompt_length - tally.cached_tokens, sum(tally.accepted_at)
    figures = {
        "cache_n": tally.cached_tokens,
        "prompt_n": prefilled,
        **_speeds("prompt", prefilled, tally.prompt_seconds),
        "predicted_n": len(sequence.tokens) - sequence.prompt_length,
        **_speeds("predicted", tally.rounds + accepted, tally.seconds),
        "draft_n": tally.drafted,
        "draft_n_accepted": accepted,
    }
    if tally.plain_seconds and tally.seconds:
        figures["speedup"] = tally.plain_seconds / tally.seconds
    return figures
