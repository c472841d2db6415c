"""Measures every table of docs/benchmarks.md, and writes the results into that page.

Run it with nothing else running. It takes about 90 minutes on two cores, once the models are in the cache.
It needs `python scripts/llama_source.py --server`, and the `test` extra. The page changes only after the
last measurement. Each result is saved in --results as it comes, so a run that was stopped carries on from
there, unless the code has changed. Give a new folder to measure again.
"""

import argparse
import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from eagle3_convert.files.outputs import atomic_output
from eagle3_gguf import Engine
from eagle3_gguf.ggml.bindings import cpu_name
from eagle3_gguf.loading.sources import ModelSources

sys.path.append(str(_CHECKOUT := Path(__file__).parents[1]))  # for tests.support

from tests.support import llama_source

PAGE, _PLOT = _CHECKOUT / "docs/benchmarks.md", "speed.png"
# Spec-Bench's numbers for eight questions of each of its six tasks.
QUESTIONS = [*range(81, 152, 10), *(first + 2 * n for first in (161, 241, 321, 401, 481) for n in range(8))]
_TABLE = re.compile(r"(?<=<!-- measured: )(\w+) -->\n.*?(?=<!-- end -->)", re.DOTALL)

_PACKAGES = ("eagle3_gguf", "convert")
_SMOLLM3 = "HuggingFaceTB/SmolLM3-3B:Q4_K_M"
_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0"
_WEIGHT_TYPES = "F16 Q8_0 Q6_K Q4_K Q4_0 IQ4_XS Q2_K IQ3_S"
_SERVING_FLAGS = "--peer-flags=-fa on --spec-type ngram-mod"

Command = list[object]  # the name of a script in this folder, and its arguments


class Inputs(NamedTuple):
    """The files that the benchmarks read and write."""

    peer: Path
    all_prompts: Path
    some_prompts: Path
    plot: Path


def _smollm2(size: str, weight_type: str = "Q8_0") -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct:{weight_type}"


def commands_by_table(inputs: Inputs, smollm3_file: Path, granite_file: Path) -> dict[str, list[Command]]:
    """Returns the commands whose output makes up each table."""
    peer = ["--peer", inputs.peer]

    def speed(name: str, model: str, *flags: object) -> Command:
        return ["bench_target", model, "--name", name, "--prompts", inputs.some_prompts, *peer, *flags]

    return {
        "speed": [
            speed("SmolLM3-3B Q4_K_M", _SMOLLM3, "--system", "/no_think", "--plot", inputs.plot),
            speed("The same, thinking, `--temp 0.8`", _SMOLLM3, "--temp", 0.8),
            speed("SmolLM2-1.7B Q8_0", _smollm2("1.7B")),
            speed("Granite 3.1 1B-A400M Q8_0", _GRANITE),
            speed("SmolLM2-360M Q8_0", _smollm2("360M")),
        ],
        "agents": [["bench_agents", "-m", smollm3_file, "--calls-as-text", *peer, _SERVING_FLAGS]],
        "kernels": [
            ["bench_passes", *_WEIGHT_TYPES.split(), "--repeats", 5],
            ["bench_passes", "Q4_K", "--mapped", "--repeats", 5],
        ],
        "memory": [
            ["bench_memory", _SMOLLM3, "--name", "SmolLM3-3B Q4_K_M", *peer],
            ["bench_memory", _smollm2("360M"), "--name", "SmolLM2-360M Q8_0", *peer],
        ],
        "differences": [
            ["compare_plain", "--stock-kernels", "-m", _smollm2("135M", "Q4_K_M"), "--temp", temperature]
            for temperature in (0, 0.8)
        ],
        "conversion": [["bench_large_convert"]],
        "install": [["bench_install"]],
        "serving": [["bench_server", "--prompts", inputs.all_prompts, "--clients", 4, *peer, _SERVING_FLAGS]],
        "tools": [
            ["bench_tools", "-m", granite_file, "--name", "Granite 3.1 1B-A400M Q8_0", *peer],
            [
                "bench_tools",
                "-m",
                smollm3_file,
                "--name",
                "SmolLM3-3B Q4_K_M",
                "--system",
                "/no_think",
                *peer,
            ],
        ],
    }


def write_prompts(questions_file: Path, inputs: Inputs) -> None:
    """Writes the 48 chosen questions to one file, and every fourth of them to another."""
    lines = filter(str.strip, questions_file.read_text(encoding="utf-8-sig").split("\n"))
    by_number = {json.loads(line).get("question_id"): line + "\n" for line in lines}
    if missing := [number for number in QUESTIONS if number not in by_number]:
        sys.exit(f"{questions_file} has no question {missing[0]}. Give Spec-Bench's question.jsonl.")
    for path, numbers in ((inputs.all_prompts, QUESTIONS), (inputs.some_prompts, QUESTIONS[1::4])):
        path.write_text("".join(by_number[number] for number in numbers), encoding="utf-8")


def source_version() -> str:
    """Returns a hash of the packages' sources, so that the results of two versions are never mixed."""
    if subprocess.check_output(["git", "status", "--porcelain", *_PACKAGES], cwd=_CHECKOUT):
        sys.exit(
            "The packages have uncommitted changes. Commit them, so that the figures are of one version."
        )
    trees = subprocess.check_output(["git", "ls-tree", "HEAD", *_PACKAGES], cwd=_CHECKOUT)
    return hashlib.sha256(trees).hexdigest()[:8]


def output_of(command: Command, results: Path) -> str:
    """Returns what a command prints. It is run only if `results` does not have that yet."""
    script, *arguments = map(str, command)
    saved = results / f"{script}-{hashlib.sha256(repr(arguments).encode()).hexdigest()[:8]}.md"
    if not saved.exists():
        print(f"{time.strftime('%H:%M')} {shlex.join([script, *arguments])}", flush=True)
        with saved.with_suffix(".log").open("wb") as log:
            program = [sys.executable, "-X", "utf8", f"{_CHECKOUT}/scripts/{script}.py", *arguments]
            done = subprocess.run(program, stdout=subprocess.PIPE, stderr=log)
        if done.returncode:
            sys.exit(f"{script} failed, and {log.name} says why. The same command carries on from here.")
        saved.write_bytes(done.stdout)
    print(output := saved.read_text(encoding="utf-8"), flush=True)
    return output


def joined_table(outputs: list[str]) -> str:
    """Joins tables that have the same two lines of header."""
    first, *others = (output.splitlines(keepends=True) for output in outputs)
    return "".join([*first, *(row for other in others for row in other[2:])])


def with_tables(page: str, tables: dict[str, str]) -> str:
    """Returns the page with each marked table replaced."""
    return _TABLE.sub(lambda match: f"{match[1]} -->\n\n{tables[match[1]]}\n", page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--results", type=Path, required=True, help="a folder for the results and logs")
    parser.add_argument("--peer", type=Path, default=llama_source.SERVER, help="the path of llama-server")
    parser.add_argument("--cpu", help="the processor's name, if the system's own is vague")
    given = parser.parse_args()
    for path in (given.questions, given.peer):
        if not path.is_file():
            parser.error(f"{path} is not a file.")
    (results := given.results.resolve() / source_version()).mkdir(parents=True, exist_ok=True)
    inputs = Inputs(given.peer.resolve(), results / "48.jsonl", results / "12.jsonl", results / _PLOT)
    write_prompts(given.questions, inputs)
    files = [ModelSources.locate(each, None, no_draft=True).target_file() for each in (_SMOLLM3, _GRANITE)]
    with Engine(files[1], no_draft=True, ctx_size=512) as engine:
        machine = f"{given.cpu or cpu_name()}, {engine.threads} threads, `{engine.kernels}` kernels"
    tables = {"machine": f"The machine: {machine}.\n"}
    for name, commands in commands_by_table(inputs, *files).items():
        tables[name] = joined_table([output_of(command, results) for command in commands])
    with atomic_output(PAGE) as new_page:
        new_page.write_text(with_tables(PAGE.read_text(encoding="utf-8"), tables), encoding="utf-8")
    shutil.copyfile(inputs.plot, PAGE.with_name(_PLOT))
    print(f"Wrote {PAGE}. Now compare the README's headline figures with it.")


if __name__ == "__main__":
    main()
