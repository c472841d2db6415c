"""`bench` times us against plain decoding and llama-server, and reports the result."""

import json
import sys

import pytest

from eagle3_gguf.bench.contenders import GREEDY
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.bench.run import run_benchmark
from eagle3_gguf.text.prompt_files import read_prompts
from tests.support.commands import assert_refused, run_cli


@pytest.mark.slow
def test_every_setting_of_the_peer_runs_and_its_best_is_reported_and_drawn(tiny, llama_server, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"task": "$a_{ cost$", "prompt": "Hello"}')
    options = ["--prompts", tmp_path / "p.jsonl", "--plot", tmp_path / "my plot.svg", "--temp", 0.7, "--json"]
    done = run_cli(
        "bench", "-m", tiny.target, "-md", tiny.good, "--peer", llama_server, "-n", 24, "-t", 1, *options
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    overall = report["overall"]
    ratios = [overall[f"speed_over_{name}"] for name in ("peer_plain", "peer", "peer_tuned")]
    assert (
        overall["speed_over_peer_best"]
        == min(ratios)
        == overall[f"speed_over_{report['peer_best']['contender']}"]
    )
    assert overall["peer_plain"]["same_as_plain"] == 1  # one seed for all
    assert 0 < overall["ours"]["python_share"] < 1
    assert 0 < overall["plain"]["graph_reuse"] <= 1
    for peaks in (report["memory"]["ours"], report["memory"]["peer"]):
        assert 0 < peaks["drafter_bytes"] == peaks["drafting_bytes"] - peaks["plain_bytes"]
    for text in ("Speed by task", "Acceptance by depth", "$a_{ cost$", "on CPU"):
        assert text in (tmp_path / "my plot.svg").read_text()


def test_each_part_is_switched_off_in_turn(tiny):
    arguments, cases = (
        {"model": tiny.target, "draft": tiny.good, "threads": 1},
        read_prompts(BUNDLED_PROMPTS)[:2],
    )
    overall = run_benchmark(arguments, cases, 60, GREEDY, None, tune_peer=False, ablate=True)["overall"]
    names = [f"without_{part}" for part in ("kernels", "drafter", "tree", "lookup")]
    assert [overall[name]["same_as_plain"] for name in names] == [2] * 4
    drafts = [overall[name]["draft_n"] for name in ("ours", *names[1:])]
    assert len(set(drafts)) == 4
    assert min(drafts) > 0
    by_depth = overall["ours"]["acceptance_by_depth"]
    assert by_depth == sorted(by_depth, reverse=True)
    assert 0 < by_depth[0] <= 1


def test_the_table_has_a_row_for_each_task(tiny):
    done = run_cli("bench", "-m", tiny.target, "-md", tiny.good, "-n", 10, "-t", 1, "--ablate")
    table, _, notes = done.stdout.partition("\n\n")
    assert notes.count("Without the") == 4
    rows = [line.split()[0] for line in table.splitlines() if line.count("x ") == 2]
    assert rows == ["chat", "code", "maths", "questions", "summaries", "translation", "overall"]


@pytest.mark.slow
def test_bad_peers_and_prompts(tiny):
    bench = ["bench", "-m", tiny.target, "-md", tiny.good]
    assert_refused(run_cli(*bench, "--peer", "absent-server"), "absent-server", "--peer")
    assert_refused(run_cli(*bench, "--peer", sys.executable), "did not start", "--peer")
    assert_refused(run_cli(*bench, "-c", 200), "Line", "Raise -c")
    assert_refused(run_cli(*bench, "--plot", "plot.docx"), "plot.docx", ".png")
    assert_refused(run_cli(*bench, "--plot", "absent/plot.png"), "absent/plot.png", "folder")


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["good", "random"])
def test_llama_server_drafts_as_we_do_from_our_files(tiny, llama_server, drafter):
    models = ["-m", tiny.target, "-md", getattr(tiny, drafter)]
    done = run_cli("bench", *models, "--peer", llama_server, "--chain", 3, "-n", 24, "-t", 1, "--json")
    assert done.returncode == 0, done.stderr
    overall = json.loads(done.stdout)["overall"]
    assert overall["peer"]["same_as_plain"] >= overall["prompts"] - 1
    assert overall["peer"]["draft_n"] == pytest.approx(overall["ours"]["draft_n"], rel=0.03)
    assert overall["peer"]["draft_n_accepted"] == pytest.approx(
        overall["ours"]["draft_n_accepted"], rel=0.03, abs=1
    )
