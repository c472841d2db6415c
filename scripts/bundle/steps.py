"""Runs steps in order until a time limit, and remembers how far it got, so that the next run carries on."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .parts import Parts, missing, unpack

DONE, FAILED, UNFINISHED = "done", "failed", "unfinished"
_LOG_LINES = 40
_SECONDS_TO_STOP = 5

Record = dict[str, Any]


@dataclass(frozen=True)
class Step:
    """Unpacks its `parts`, and then runs its `commands`. It runs again if either of them changes."""

    name: str
    commands: Sequence[Sequence[str]] = ()
    parts: Parts = field(default_factory=dict)
    needs: Sequence[str] = ()  # the steps that must be done first
    # A measurement's output is kept. It starts over if it is stopped, whereas a build loses little.
    is_measurement: bool = False


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Ends a command and its children. They are asked first, so that a build removes half-written files."""
    for number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_STOP)


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8", "replace").splitlines()


def _write_json(path: Path, value: object) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(value, indent=1), "utf-8")
    partial.replace(path)


class Runner:
    """Takes the parts from `bundle`, works in `work`, and keeps its report up to date in `output`."""

    def __init__(
        self, steps: Sequence[Step], bundle: Path, work: Path, output: Path, environment: Mapping[str, str]
    ) -> None:
        self._steps = {step.name: step for step in steps}
        self._bundle, self._work, self._output, self._environment = bundle, work, output, environment
        (work / "logs").mkdir(parents=True, exist_ok=True)
        self._state_file = work / "state.json"
        saved = json.loads(self._state_file.read_bytes()) if self._state_file.exists() else {}
        self.records: dict[str, Record] = {}
        for step in steps:
            self.reset(step.name)
            if saved.get(step.name, {}).get("inputs") == self.records[step.name]["inputs"]:
                self.records[step.name] = saved[step.name]

    def reset(self, name: str) -> None:
        """Forgets a step's result, so that it runs again."""
        inputs = self._inputs(self._steps[name])
        self.records[name] = {"status": UNFINISHED, "reason": "It has not started.", "runs": 0, "seconds": 0}
        self.records[name]["inputs"] = inputs

    def _inputs(self, step: Step) -> list[str]:
        """Returns all that a step's result depends on, including the inputs of the steps that it needs."""
        inherited = [each for name in step.needs for each in self._inputs(self._steps[name])]
        return list(dict.fromkeys([*inherited, *step.parts.values(), *map(" ".join, step.commands)]))

    @property
    def status(self) -> str:
        """`UNFINISHED` if another run can get further. Otherwise it says whether every step succeeded."""
        statuses = {record["status"] for record in self.records.values()}
        return next(each for each in (UNFINISHED, FAILED, DONE) if each in statuses)

    def run(self, seconds: float) -> str:
        """Runs every step that it can within `seconds`, and returns the status.

        A measurement that has failed is not tried again, but any other step is.
        """
        deadline, has_worked = time.monotonic() + seconds, False
        self._save()
        for step in self._steps.values():
            record = self.records[step.name]
            if record["status"] == DONE or (
                record["status"] == FAILED and step.is_measurement and record["runs"]
            ):
                continue
            # A measurement that starts late would probably be stopped, and its time would be lost.
            has_time = not has_worked or deadline - time.monotonic() > seconds / 2 * step.is_measurement
            if obstacle := self._obstacle(step, has_time):
                record["status"], record["reason"] = obstacle
            else:
                print(f"{step.name}: running", flush=True)
                self._attempt(step, deadline, has_whole_run=not has_worked)
                has_worked = True
            self._save()
        return self.status

    def _obstacle(self, step: Step, has_time: bool) -> tuple[str, str] | None:
        """Returns the status and the reason of a step that cannot start now."""
        for status, words in ((FAILED, "failed"), (UNFINISHED, "is not done")):
            for name in step.needs:
                if self.records[name]["status"] == status:
                    return status, f"It needs the step '{name}', which {words}."
        if absent := missing(step.parts, self._bundle):
            return UNFINISHED, f"These parts are missing or damaged: {', '.join(absent)}."
        return None if has_time else (UNFINISHED, "Too little of this run's time was left.")

    def _attempt(self, step: Step, deadline: float, *, has_whole_run: bool) -> None:
        record, started = self.records[step.name], time.monotonic()
        log, output = (self._work / "logs" / f"{step.name}.{end}" for end in ("log", "out"))
        for path in (log, output):
            path.write_bytes(b"")
        for key in ("reason", "log", "result"):
            record.pop(key, None)
        try:
            if step.parts:
                unpack(step.parts, self._bundle, self._work)
            for command in step.commands:
                self._call(command, deadline, log, output if step.is_measurement else log)
            record["status"] = DONE
        except subprocess.TimeoutExpired:
            if step.is_measurement and has_whole_run:
                record |= {"status": FAILED, "reason": "It takes longer than a whole run."}
            else:
                record |= {"status": UNFINISHED, "reason": "It was stopped at the time limit."}
        except subprocess.CalledProcessError as error:
            record |= {"status": FAILED, "reason": str(error)}
        except OSError as error:
            record |= {"status": FAILED, "reason": f"{error.strerror}: {error.filename}"}
        record["runs"] += 1
        record["seconds"] = round(record["seconds"] + time.monotonic() - started, 1)
        if record["status"] != DONE:
            # Parallel compilers go on printing after one has failed, so their first errors are kept too.
            lines = _lines(log)
            errors = [line for line in lines[:-_LOG_LINES] if "error" in line.lower()]
            record["log"] = errors[:_LOG_LINES] + lines[-_LOG_LINES:]
        if step.is_measurement:
            try:
                record["result"] = json.loads(output.read_bytes())
            except ValueError:
                record["result"] = _lines(output)

    def _call(self, command: Sequence[str], deadline: float, log: Path, output: Path) -> None:
        with log.open("ab") as errors, output.open("ab") as results:
            process = subprocess.Popen(
                command, cwd=self._work, env=self._environment, stdin=subprocess.DEVNULL, stdout=results,
                stderr=errors, start_new_session=True,
            )  # fmt: skip
        try:
            if status := process.wait(max(deadline - time.monotonic(), 0)):
                raise subprocess.CalledProcessError(status, " ".join(command[:4]))
        finally:
            _stop(process)  # A command that crashed may have left a llama-server running.

    def _save(self) -> None:
        _write_json(self._state_file, self.records)
        steps = {
            name: {key: value for key, value in record.items() if key != "inputs"}
            | {"commands": [" ".join(command) for command in self._steps[name].commands]}
            for name, record in self.records.items()
        }
        _write_json(self._output, {"status": self.status, "steps": steps})
