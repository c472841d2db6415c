"""Prometheus metrics, under llama-server's names where it has one."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.process.prometheus import omit_creation_times

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Each counter has its help text, and a function that gives what a finished sequence adds to it.
_COUNTERS: dict[str, tuple[str, Callable[[TokenSequence], float]]] = {
    "llamacpp:prompt_tokens": (
        "Prompt tokens prefilled.",
        lambda each: max(min(each.committed, each.prompt_length) - each.tally.cached_tokens, 0),
    ),
    "llamacpp:prompt_seconds": ("Time spent on prefill.", lambda each: each.tally.prompt_seconds),
    "llamacpp:tokens_predicted": ("Tokens generated.", lambda each: len(each.tokens) - each.prompt_length),
    "llamacpp:tokens_predicted_seconds": ("Time spent on decoding.", lambda each: each.tally.seconds),
    "llamacpp:spec_decode_num_drafts": (
        "Rounds that verified a draft.",
        lambda each: each.tally.drafted_rounds,
    ),
    "llamacpp:spec_decode_num_draft_tokens": ("Drafted tokens verified.", lambda each: each.tally.drafted),
    "llamacpp:spec_decode_num_accepted_tokens": (
        "Drafted tokens accepted.",
        lambda each: sum(each.tally.accepted_at),
    ),
    "eagle3:prompt_tokens_cached": (
        "Prompt tokens found in the prompt cache.",
        lambda each: each.tally.cached_tokens,
    ),
    "eagle3:rounds": ("Rounds after the prefill, drafted or not.", lambda each: each.tally.rounds),
}


class Metrics:
    """One server's metrics. The worker updates the public ones itself."""

    def __init__(self) -> None:
        omit_creation_times()
        self._registry = registry = CollectorRegistry()
        self._counters = {
            name: Counter(name, text, registry=registry) for name, (text, _) in _COUNTERS.items()
        }
        self._accepted_at = Counter(
            "llamacpp:spec_decode_num_accepted_tokens_per_pos",
            "Drafted tokens accepted at each depth, from 0.",
            ["position"],
            registry=registry,
        )
        self._answers = Counter(
            "eagle3:answers", "Answers, by how they ended.", ["ending"], registry=registry
        )
        self.passes = Counter("llamacpp:n_decode", "Forward passes of the target.", registry=registry)
        self.failed_passes = Counter(
            "eagle3:failed_passes",
            "Failed passes, by whether answers shared them.",
            ["kind"],
            registry=registry,
        )
        for kind in ("shared", "alone"):  # A series that starts at 0 shows its first failure as a rise.
            self.failed_passes.labels(kind)
        self.processing = Gauge("llamacpp:requests_processing", "Answers being written.", registry=registry)
        self.deferred = Gauge("llamacpp:requests_deferred", "Answers waiting for a slot.", registry=registry)
        # Each worker adds a function that counts its answers: those being written, and those that wait.
        self.workloads: set[Callable[[], tuple[int, int]]] = set()
        self.processing.set_function(lambda: sum(each()[0] for each in self.workloads.copy()))
        self.deferred.set_function(lambda: sum(each()[1] for each in self.workloads.copy()))

    def count(self, sequence: TokenSequence) -> None:
        """Adds a sequence that has ended, failed or been cancelled."""
        for name, (_, amount) in _COUNTERS.items():
            self._counters[name].inc(amount(sequence))
        for depth, accepted in enumerate(sequence.tally.accepted_at):
            self._accepted_at.labels(depth).inc(accepted)
        self._answers.labels("error" if sequence.error else sequence.finish_reason or "cancelled").inc()

    def text(self) -> bytes:
        """Returns the body of `/metrics`."""
        return generate_latest(self._registry)
