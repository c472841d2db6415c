"""The thread that runs `Engine` for the server, and the queue of requests that it serves."""

import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.engine import Engine
from eagle3_gguf.process.heap import release_free_memory
from eagle3_gguf.results import Piece
from eagle3_gguf.server.errors import SHUTTING_DOWN, HttpError
from eagle3_gguf.server.metrics import Metrics

# Waking the event loop takes a core from llama.cpp's threads, so fast rounds are sent a few at a time.
_WAKE_SECONDS = 0.04
# Free heap memory goes back to the system after this many answers.
_ANSWERS_BETWEEN_HEAP_TRIMS = 32

logger = logging.getLogger(__name__)


def _describe(error: BaseException) -> str:
    """Returns the error's type and where it was raised, but not its text, which may quote a prompt."""
    where = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {where.filename}:{where.lineno}"


def log_failure(error: BaseException) -> None:
    """Logs that a request failed, in words that cannot reveal its prompt."""
    logger.warning("A request failed with %s.", _describe(error))


class Job:
    """One request's sequences, and the pieces that they have produced.

    The worker's thread calls `wake` when there are pieces to take, or an error. Setting `cancelled` makes the
    worker drop the sequences before its next round.
    """

    def __init__(self, sequences: list[TokenSequence], wake: Callable[[], object], *, streams: bool) -> None:
        self.indices = {sequence: index for index, sequence in enumerate(sequences)}
        self.pieces: deque[tuple[int, Piece]] = deque()
        self.error: Exception | None = None
        self.cancelled = False
        self._wake, self._streams = wake, streams
        self._next_wake = 0.0

    def deliver(self, sequence: TokenSequence) -> None:
        """Queues a sequence's new text. A job that does not stream gets it only when the sequence ends."""
        if sequence.error:
            self.fail(sequence.error)
        elif sequence.ended:
            self.pieces.append((self.indices[sequence], sequence.take_piece()))
            self._wake()
        elif self._streams and (piece := sequence.take_piece()).tokens:
            self.pieces.append((self.indices[sequence], piece))
            if (now := time.monotonic()) >= self._next_wake and piece.text:
                self._next_wake = now + _WAKE_SECONDS
                self._wake()

    def fail(self, error: Exception) -> None:
        self.error, self.cancelled = error, True
        self._wake()


class Worker:
    """Runs jobs on its own thread, first come, first served. A `with` block starts and stops the thread.

    Workers that are given the same `executor` take turns on it, a pass at a time.
    """

    def __init__(self, engine: Engine, metrics: Metrics, executor: Executor | None = None) -> None:
        self._engine, self._metrics, self._executor = engine, metrics, executor
        self._arrivals: deque[Job] = deque()
        self._arrived = threading.Event()
        self._jobs: dict[TokenSequence, Job] = {}  # They are in order of arrival. Only the worker edits it.
        self._served: list[TokenSequence] = []
        # After a shared pass fails, each of its sequences runs alone until it has this many tokens.
        # Only one that also fails alone gets an error.
        self._isolated: dict[TokenSequence, int] = {}
        self._ended_count = 0
        self._refusing = self._closed = False
        self._thread = threading.Thread(target=self._work, name="engine")
        metrics.workloads.add(self._workload)

    def __enter__(self) -> "Worker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Ends the thread, and waits for the pass that it is in."""
        self._closed = True
        self._arrived.set()
        self._thread.join()
        self._metrics.workloads.discard(self._workload)

    def submit(self, job: Job) -> None:
        self._arrivals.append(job)
        self._arrived.set()

    def give_up(self) -> None:
        """Makes every running, queued and future request fail with a 503."""
        self._refusing = True

    def _workload(self) -> tuple[int, int]:
        processing = sum(sequence in self._jobs for sequence in self._served)
        return processing, max(len(self._jobs) + len(self._arrivals) - processing, 0)

    def _advance(self, waiting: list[TokenSequence]) -> list[TokenSequence]:
        if self._executor:
            return self._executor.submit(self._engine.advance, waiting).result()
        return self._engine.advance(waiting)

    def _work(self) -> None:
        while not self._closed:
            try:
                self._step()
            except BaseException as error:
                # A panic in llguidance is not an `Exception`. If this thread died, all requests would hang.
                log_failure(error)
                jobs, self._jobs = set(self._jobs.values()), {}
                for job in jobs:
                    job.fail(HttpError(500, "The engine failed. The server's log says where. Try again."))

    def _step(self) -> None:
        """Takes in new jobs, drops cancelled ones, and runs one round. It blocks while there is no work."""
        if not self._jobs:
            self._arrived.wait()
            self._arrived.clear()
        while self._arrivals:
            job = self._arrivals.popleft()
            self._jobs |= dict.fromkeys(job.indices, job)
        for sequence, job in list(self._jobs.items()):
            if self._refusing and not job.cancelled:
                job.fail(HttpError(503, SHUTTING_DOWN))
            if job.cancelled or sequence.ended:
                self._report(sequence)
        self._isolated = {
            each: goal
            for each, goal in self._isolated.items()
            if each in self._jobs and len(each.tokens) < goal
        }
        if waiting := list(self._isolated)[:1] or list(self._jobs)[: self._engine.parallel]:
            self._run_round(waiting)

    def _run_round(self, waiting: list[TokenSequence]) -> None:
        try:
            self._served = self._advance(waiting)
            self._metrics.passes.inc()
        except BaseException as error:
            self._metrics.failed_passes.labels("shared" if len(waiting) > 1 else "alone").inc()
            if not isinstance(error, Exception):
                raise
            if len(waiting) > 1:
                logger.warning(
                    "A pass shared by %d answers failed with %s. Each will be tried alone.",
                    len(waiting),
                    _describe(error),
                )
                # The repeated prefill yields one token, and a second shows that decoding works too.
                self._isolated = {each: len(each.tokens) + 2 for each in waiting}
                return
            log_failure(error)
            self._served = waiting
            waiting[0].error = HttpError(500, str(error)) if isinstance(error, Eagle3Error) else error
        for sequence in self._served:
            self._report(sequence)

    def _report(self, sequence: TokenSequence) -> None:
        """Passes a sequence's progress to its job, and retires the sequence if it ended or was cancelled."""
        job = self._jobs[sequence]
        if job.cancelled or sequence.ended:  # Counting comes first, so the metrics never lag a reply.
            del self._jobs[sequence]
            sequence.sampler.close()
            self._metrics.count(sequence)
            self._ended_count += 1
            if self._ended_count % _ANSWERS_BETWEEN_HEAP_TRIMS == 0:
                release_free_memory()
        if not job.cancelled:
            job.deliver(sequence)
