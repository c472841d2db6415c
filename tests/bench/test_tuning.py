"""Tuning finds llama-server's fastest flags."""

from eagle3_gguf.bench.contenders import TimedAnswer
from eagle3_gguf.bench.tuning import tune


def test_tuning_finds_the_fastest_mix_and_never_runs_many_servers():
    running, most = [], []

    def start(flags, stack):
        running.append(flags)
        stack.callback(running.remove, flags)
        most.append(len(running))
        mixed = "ngram-cache" in flags and "draft-eagle3" in flags
        gains = ["ngram-cache" in flags, "0.8" in flags, ("on" if mixed else "off") in flags]
        return lambda prompt, limit: TimedAnswer([0] * 11, 10 - sum(gains) - 2 * mixed, 0, 0)

    flags = tune(start, [[number] for number in range(30)], 11, has_drafter=True)
    assert " ".join(flags) == (
        "-fa on --spec-type ngram-cache --spec-type draft-eagle3 --spec-draft-n-max 3 --spec-draft-p-min 0.8"
    )
    assert (max(most), running) == (4, [])
    assert tune(start, [[1]], 11, has_drafter=False) == ("-fa", "off", "--spec-type", "ngram-cache")
