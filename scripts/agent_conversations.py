"""The conversations of bench_agents.py, each with ten turns of an assistant that reads and edits files."""

import json
from dataclasses import dataclass, field
from typing import Any

SYSTEM = (
    "You are a coding agent. Use the tools to read and change files, with one call at a time. Read a file "
    "before you change it. When the task is done, say in a sentence or two what you changed."
)


def _tool(name: str, description: str, *parameters: str) -> dict[str, Any]:
    properties = {each: {"type": "string"} for each in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    _tool("read_file", "Returns the text of a file.", "path"),
    _tool("write_file", "Creates or overwrites a file with the whole of its content.", "path", "content"),
    _tool(
        "edit_file",
        "Replaces old_text, which must occur once, with new_text.",
        "path",
        "old_text",
        "new_text",
    ),
]


@dataclass
class Conversation:
    """A scripted history. Its methods add turns, and carry out the calls on `files`."""

    files: dict[str, str]
    messages: list[dict[str, Any]] = field(default_factory=lambda: [{"role": "system", "content": SYSTEM}])

    def ask(self, text: str) -> None:
        self.messages.append({"role": "user", "content": text})

    def answer(self, text: str) -> None:
        self.messages.append({"role": "assistant", "content": text})

    def read(self, path: str) -> None:
        self._call("read_file", self.files[path], path=path)

    def write(self, path: str, content: str) -> None:
        self.files[path] = content
        self._call("write_file", f"Wrote {path}.", path=path, content=content)

    def edit(self, path: str, old: str, new: str) -> None:
        before, after = self.files[path].split(old)
        self.files[path] = before + new + after
        self._call("edit_file", f"Edited {path}.", path=path, old_text=old, new_text=new)

    def _call(self, name: str, result: str, **arguments: str) -> None:
        identifier = f"call{len(self.messages):05}"
        function = {"name": name, "arguments": json.dumps(arguments)}
        calls = [{"id": identifier, "type": "function", "function": function}]
        self.messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        self.messages.append({"role": "tool", "tool_call_id": identifier, "content": result})


_LOANS = '''"""Tracks which books are on loan."""

from datetime import date, timedelta

LOAN_DAYS = 21
FINE_PER_DAY = 0.25


class Ledger:
    def __init__(self):
        self.loans = {}

    def lend(self, book, reader, today):
        if book in self.loans:
            raise ValueError(f"{book} is already on loan")
        self.loans[book] = (reader, today + timedelta(days=LOAN_DAYS))

    def give_back(self, book, today):
        reader, due = self.loans.pop(book)
        late = (today - due).days
        return late * FINE_PER_DAY
'''
_TEST_LOANS = """from datetime import date

from loans import Ledger


def test_a_late_book_is_fined():
    ledger = Ledger()
    ledger.lend("Emma", "Ada", date(2024, 3, 1))
    assert ledger.give_back("Emma", date(2024, 3, 26)) == 1.0
"""
_EARLY_TEST = """

def test_an_early_book_is_free():
    ledger = Ledger()
    ledger.lend("Emma", "Ada", date(2024, 3, 1))
    assert ledger.give_back("Emma", date(2024, 3, 5)) == 0
"""


def library() -> Conversation:
    """Fixes a bug in Python, adds a test, and renames a method."""
    chat = Conversation({"loans.py": _LOANS, "test_loans.py": _TEST_LOANS})
    chat.ask("Readers who return a book early get a negative fine. Read loans.py and fix that.")
    chat.read("loans.py")
    chat.edit(
        "loans.py",
        "        late = (today - due).days\n        return late * FINE_PER_DAY",
        "        late = max((today - due).days, 0)\n        return late * FINE_PER_DAY",
    )
    chat.answer("give_back now counts no fewer than zero late days, so an early return costs nothing.")
    chat.ask("Read test_loans.py, and write it again with a second test for an early return.")
    chat.read("test_loans.py")
    chat.write("test_loans.py", _TEST_LOANS + _EARLY_TEST)
    chat.answer(
        "I added test_an_early_book_is_free, which expects no fine for a book returned after four days."
    )
    chat.ask("Rename give_back to return_book. Write the whole of loans.py with write_file.")
    chat.write("loans.py", chat.files["loans.py"].replace("give_back", "return_book"))
    chat.answer("The method is now called return_book in loans.py. The tests still use the old name.")
    chat.ask("Then write test_loans.py with the new name too.")
    chat.write("test_loans.py", chat.files["test_loans.py"].replace("give_back", "return_book"))
    chat.answer("Both tests now call return_book.")
    return chat


_FORECAST = """const settings = require("./settings.json");

async function fetchForecast(city) {
  const url = `${settings.baseUrl}/forecast?city=${city}&days=${settings.days}`;
  const response = await fetch(url);
  const data = await response.json();
  return data.days.map((day) => ({
    date: day.date,
    low: Math.round(day.min),
    high: Math.round(day.max),
  }));
}

module.exports = { fetchForecast };
"""
_SETTINGS = """{
  "baseUrl": "https://weather.example/api",
  "days": 3,
  "units": "metric",
  "cities": ["Bergen", "Porto", "San Jose"]
}
"""
_README = """# Forecast

Prints the coming days' lows and highs for a few cities.

## Settings

Edit `settings.json`:

- `baseUrl` is the address of the weather service.
- `days` is the number of days to show, 3 by default.
- `units` is "metric" or "imperial".
- `cities` lists the places to look up.
"""


def forecast() -> Conversation:
    """Changes JavaScript, its JSON settings and its Markdown manual."""
    chat = Conversation({"forecast.js": _FORECAST, "settings.json": _SETTINGS, "README.md": _README})
    chat.ask("Cities with a space in their name break the request in forecast.js. Please look and fix it.")
    chat.read("forecast.js")
    chat.edit(
        "forecast.js",
        "/forecast?city=${city}&days=${settings.days}`;",
        "/forecast?city=${encodeURIComponent(city)}&days=${settings.days}`;",
    )
    chat.answer("The city is now passed through encodeURIComponent, so spaces and accents are escaped.")
    chat.ask("Show five days and add Tartu. Read settings.json and write it back, then update README.md.")
    chat.read("settings.json")
    chat.write("settings.json", _SETTINGS.replace("3,", "5,").replace('Jose"', 'Jose", "Tartu"'))
    chat.read("README.md")
    chat.write("README.md", _README.replace("3 by default", "5 by default"))
    chat.answer("The settings now ask for five days and include Tartu, and the README gives the new default.")
    chat.ask("Write the whole of forecast.js again, throwing an error if the response is not ok.")
    check = (
        "  if (!response.ok) {\n    throw new Error(`No forecast for ${city}: ${response.status}`);\n  }\n"
    )
    chat.write("forecast.js", chat.files["forecast.js"].replace("  const data", check + "  const data"))
    chat.answer("fetchForecast now throws an error with the city and the status when a request fails.")
    return chat


CONVERSATIONS = {"library": library, "forecast": forecast}
