"""This module measures what drafting adds to peak memory.

A process's peak never falls, so each figure is measured in a process of its own.
"""

import json
import os
import subprocess
import sys
from itertools import chain, cycle, islice
from typing import TYPE_CHECKING, Any

import eagle3_gguf
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import lossy_text
from eagle3_gguf.bench.contenders import GREEDY, Flags, ask_engine, ask_peer, drafting_flags, peer_arguments
from eagle3_gguf.bench.peer import start_peer
from eagle3_gguf.system.memory import peak_memory

if TYPE_CHECKING:
    from eagle3_gguf.engine import Engine

_PROMPT_TOKENS = 500  # about a whole batch, for which the buffers are largest


def _engine_peak(arguments: dict[str, Any], prompt: list[int], max_tokens: int) -> int:
    job = json.dumps([arguments, prompt, max_tokens], default=os.fspath).encode()
    done = subprocess.run([sys.executable, "-m", __name__], input=job, capture_output=True)
    if done.returncode:
        cause = lossy_text(done.stderr).strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise Eagle3Error(f"Measuring peak memory failed ({cause}). --no-memory skips it.")
    return int(done.stdout)


def _peer_peak(server: str, ours: "Engine", flags: Flags, prompt: list[int], max_tokens: int) -> int:
    with start_peer(server, peer_arguments(ours, flags)) as peer:
        ask_peer(peer, GREEDY, prompt, max_tokens)
        return peak_memory(peer.process.pid) or 0


def measure_peaks(
    ours: "Engine", arguments: dict[str, Any], prompts: list[list[int]], max_tokens: int, server: str | None
) -> dict[str, dict[str, int]]:
    """Returns each contender's peak resident bytes on this machine, with and without drafting.

    The result is empty without a drafter, and with RPC workers, which serve only one process at a time.
    """
    if ours.draft_path is None or ours.device_flags.workers:
        return {}
    length = min(_PROMPT_TOKENS, ours.ctx_size - max_tokens - 1)
    prompt = list(islice(cycle(chain.from_iterable(prompts)), length))
    pairs = {
        "ours": [_engine_peak(arguments | {"no_draft": plain}, prompt, max_tokens) for plain in (True, False)]
    }
    if server and ours.peer_draft_type:
        pairs["peer"] = [
            _peer_peak(server, ours, each, prompt, max_tokens) for each in ((), drafting_flags(ours))
        ]
    return {
        name: {"plain_bytes": plain, "drafting_bytes": drafting, "drafter_bytes": drafting - plain}
        for name, (plain, drafting) in pairs.items()
    }


def _answer_one() -> None:
    """Runs in the child process: answers the job on standard input, and prints the peak memory."""
    arguments, prompt, max_tokens = json.load(sys.stdin)
    with eagle3_gguf.Engine(**arguments) as engine:
        ask_engine(engine, GREEDY, prompt, max_tokens)
        print(peak_memory(os.getpid()) or 0)


if __name__ == "__main__":
    _answer_one()
