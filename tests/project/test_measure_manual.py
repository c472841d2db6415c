"""The script that measures the manual's figures fills every table of the page, and nothing else."""

import importlib
import json
import re
import sys
from pathlib import Path

import pytest

from tests.support import llama_source
from tests.support.commands import run_cli

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture(scope="module")
def script():
    return importlib.import_module("scripts.measure_manual")


@pytest.fixture
def inputs(script, tmp_path):
    return script.Inputs(*(tmp_path / name for name in ("peer", "48", "12", "plot")))


def test_the_page_has_a_place_for_every_table_and_no_other_figures(script, inputs):
    commands = script.commands_by_table(inputs, Path("a.gguf"), Path("b.gguf"))
    assert all((SCRIPTS / f"{each[0]}.py").is_file() for table in commands.values() for each in table)
    tables = {name: f"<{name}>\n" for name in ("machine", *commands)}
    page = script.with_tables(script.PAGE.read_text(encoding="utf-8"), tables)
    assert all(page.count(table) == 1 for table in tables.values())
    assert script.with_tables(page, tables) == page
    assert not re.search(r"\d ?(×|%|tok/s|MB)", page)


def test_tables_are_joined_under_one_header(script):
    assert (
        script.joined_table(["| a |\n|---|\n| 1 |\n", "| a |\n|---|\n| 2 |\n"])
        == "| a |\n|---|\n| 1 |\n| 2 |\n"
    )


def test_the_prompts_are_chosen_by_their_numbers(script, inputs, tmp_path):
    questions = tmp_path / "question.jsonl"
    rows = [json.dumps({"question_id": number, "turns": ["Hi"]}) for number in range(560, 80, -1)]
    questions.write_text("\r\n".join(rows), encoding="utf-8-sig")
    script.write_prompts(questions, inputs)
    chosen = [json.loads(line)["question_id"] for line in inputs.some_prompts.read_text().splitlines()]
    assert chosen == [91, 131, 163, 171, 243, 251, 323, 331, 403, 411, 483, 491]
    assert len(inputs.all_prompts.read_text().splitlines()) == 48
    questions.write_text("\n".join(rows[:-1]))
    with pytest.raises(SystemExit, match="no question 81"):
        script.write_prompts(questions, inputs)


def test_a_saved_result_is_used_again_and_a_failure_is_not_saved(script, tmp_path):
    assert "usage:" in script.output_of(["llama_source", "--help"], tmp_path)
    (saved,) = tmp_path.glob("*.md")
    saved.write_text("earlier")
    assert script.output_of(["llama_source", "--help"], tmp_path) == "earlier"
    with pytest.raises(SystemExit, match="llama_source failed"):
        script.output_of(["llama_source", "--unheard-of"], tmp_path)
    assert list(tmp_path.glob("*.md")) == [saved]


@pytest.mark.slow
@pytest.mark.skipif(not llama_source.SERVER.exists(), reason="needs llama-server")
def test_a_target_is_raced_and_gets_a_whole_row(tiny, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Tell me a story.\nAnd another.\n")
    flags = ["--peer", llama_source.SERVER, "--prompts", prompts, "-n", 12, "--plot", tmp_path / "speed.png"]
    program = [sys.executable, "-X", "utf8", SCRIPTS / "bench_target.py"]
    done = run_cli(tiny.target, "--system", "Be brief.", *flags, command=program)
    assert done.returncode == 0, done.stderr
    header, _, row = (line.split(" | ") for line in done.stdout.splitlines())
    assert len(row) == len(header)
    assert row[header.index("Same text")] == "2 of 2"
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
