"""OpenAI's `usage` and llama-server's `timings`."""

from typing import Any

from eagle3_gguf.decoding.sequence import TokenSequence


def usage(sequences: list[TokenSequence], per_prompt: int) -> dict[str, Any]:
    """A prompt counts once, however many answers it gets."""
    firsts = sequences[::per_prompt]
    read = sum(each.prompt_length for each in firsts)
    written = sum(len(each.tokens) - each.prompt_length for each in sequences)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(each.tally.cached_tokens for each in firsts)},
    }


def _speeds(prefix: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{prefix}_ms": 1000 * seconds,
        f"{prefix}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{prefix}_per_second": tokens / seconds if seconds else 0.0,
    }


def timings(sequence: TokenSequence) -> dict[str, float]:
    """The engine's time, so far. As in llama-server, the first token counts with the prompt."""
    tally = sequence.tally
    read, accepted = sequence.prompt_length - tally.cached_tokens, sum(tally.accepted_at)
    figures = {
        "cache_n": tally.cached_tokens,
        "prompt_n": read,
        **_speeds("prompt", read, tally.prompt_seconds),
        "predicted_n": len(sequence.tokens) - sequence.prompt_length,
        **_speeds("predicted", tally.rounds + accepted, tally.seconds),
        "draft_n": tally.drafted,
        "draft_n_accepted": accepted,
    }
    if tally.plain_seconds and tally.seconds:
        figures["speedup"] = tally.plain_seconds / tally.seconds
    return figures
