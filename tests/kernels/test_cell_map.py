"""The map of KV cells makes attention batch-invariant, and a wrong one does no harm."""

from eagle3_gguf import Engine
from eagle3_gguf.decoding.logits_processors import LogitsProcessors
from eagle3_gguf.kernels.cell_map import CellMap
from eagle3_gguf.models.conversion import convert
from tests.support.crowds import assert_as_alone, crowd, finish, start
from tests.support.systems import needs_kernels


@needs_kernels
def test_on_our_kernels_a_crowd_changes_no_bit_of_the_logits(tiny, tmp_path, monkeypatch):
    convert(f"{tiny.folder}:Q8_0", None, target := tmp_path / "q8.gguf", None)

    def differing():
        with Engine(target, tiny.good, ctx_size=400, threads=2, parallel=-1) as engine:
            sequences, count = crowd(engine, 5, lambda: LogitsProcessors(top_logprobs=3)), 0
        with Engine(target, no_draft=True, threads=1) as engine:
            for each in sequences:
                piece = each.take_piece()
                steering = LogitsProcessors(top_logprobs=3)
                finish(
                    engine,
                    [start(engine, each.tokens[: each.prompt_length], len(piece.tokens), steering=steering)],
                )
                count += piece.logprobs != steering.take_logprobs()
        return count

    assert differing() == 0
    monkeypatch.setattr(CellMap, "for_pass", lambda *_: None)
    assert differing() > 0


def test_a_wrong_cell_map_still_gives_right_answers(tiny, plain, monkeypatch):
    honest = CellMap.for_pass
    monkeypatch.setattr(
        CellMap, "for_pass", lambda self, shares: honest(self, [(n, at // 2) for n, at in shares])
    )
    with Engine(tiny.target, tiny.good, ctx_size=400, threads=1, parallel=4) as engine:
        assert_as_alone(crowd(engine, 0), plain)
