"""The table of moved names is right, old paths behave as real ones did, and new code uses none of them."""

import ast
import importlib
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from eagle3_convert._moved import MOVES, Moves
from tests.compatibility.released_interface import RELEASES, declared_attributes, read_lines, resolve

ROOT = Path(__file__).parents[2]
RELEASED = {line.split()[0] for release in RELEASES for line in read_lines(release / "names.txt")}


def has_source(module):
    path = ROOT.joinpath("convert" if module.startswith("eagle3_convert") else "", *module.split("."))
    return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()


def run_alone(program):
    """Runs a program in a new interpreter, where nothing has been imported yet, and returns its words."""
    command = [sys.executable, "-W", "error::ImportWarning", "-c", inspect.cleandoc(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_each_word_of_an_entry_is_understood():
    moves = Moves({"p": "a.b = c  old>new Same .x>y\n    d: kept Was>Is .v>w\n\ne  f>g\n"})
    assert moves.modules == {"p", "p.a", "p.a.b", "p.e"}
    assert moves.successors == {"p.a.b": "p.c"}
    assert moves.names == {
        "p.a.b": {"old": ("p.c", "new"), "kept": ("p.d", "kept"), "Was": ("p.d", "Is")},
        "p.e": {"f": ("p.e", "g")},
    }
    assert moves.members == {"p.c": [("Same", "x", "y")], "p.d": [("Is", "v", "w")]}


def test_every_module_in_the_table_was_released_and_leads_to_one_of_today():
    assert MOVES.modules <= RELEASED
    for old, new in MOVES.successors.items():
        assert (has_source(old), has_source(new)) == (False, True), old
        assert resolve(old) is resolve(new)
        assert resolve(old).__spec__.name == resolve(old).__name__ == new


def test_every_name_in_the_table_resolves_and_hides_nothing_that_its_module_defines():
    for module, names in MOVES.names.items():
        for old, (place, new) in names.items():
            assert has_source(place), place
            found = vars(resolve(place))[new]
            assert resolve(f"{module}:{old}") is found
            # The module may import another thing of that name, such as collections.abc.Sequence.
            hidden = vars(resolve(module)).get(old, found)
            origin = getattr(hidden, "__module__", resolve(module).__name__)
            assert hidden is found or origin != resolve(module).__name__, f"{module}:{old}"


def test_every_member_in_the_table_resolves_and_hides_no_other():
    for module, members in MOVES.members.items():
        for owner, old, new in members:
            cls = resolve(f"{module}:{owner}")
            assert cls.__module__ == module  # Otherwise there could be instances before there are aliases.
            declared = {name for each in cls.__mro__ for name in declared_attributes(each)}
            assert hasattr(cls, new) or new in declared, f"{owner}.{new}"
            assert old not in declared, f"{owner}.{old}"
            assert not re.search(rf"def {old}\(", inspect.getsource(cls)), f"{owner}.{old}"
            assert not hasattr(cls, "__getattr__")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("eagle3_gguf.planning.measuring.BUDGET_SECONDS", "decoding.planning.saved_costs:BUDGET_SECONDS"),
        ("eagle3_gguf.planning.candidates.LEAST_SCORE", "decoding.planning.candidates:MIN_SCORE"),
        ("eagle3_gguf.settings.PENALTY_WINDOW", "config.sampling:PENALTY_WINDOW"),
        ("eagle3_gguf.models.DEFAULT_TARGET", "models.defaults:TARGET_OF_LONE_DRAFTER"),
        ("eagle3_gguf.drafters.protocol.chains", "drafters.protocol:draft_chains"),
    ],
    ids=["moved", "moved and renamed", "split", "now a package", "renamed in place"],
)
def test_patching_an_old_name_patches_the_new_one_until_it_is_undone(old, new):
    module, name = f"eagle3_gguf.{new}".split(":")
    today = vars(resolve(module))  # These are what the module's own functions see.
    original = today[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(old, "patched")
        assert today[name] == "patched"
    assert today[name] is original
    with mock.patch(old, "mocked"):
        assert today[name] == "mocked"
    assert today[name] is original
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(old)
        assert name not in today
    assert today[name] is original


def test_a_renamed_method_property_or_attribute_is_the_new_one():
    curve = resolve("eagle3_gguf.planning.curve:Curve")
    assert curve.doubts is curve.deviations
    assert curve().doubts() == curve().deviations()

    sequence = object.__new__(resolve("eagle3_gguf.decoding.sequence:Sequence"))
    sequence.pause = 7
    assert vars(sequence) == {"snapshot_at": 7}
    sequence.snapshot_at = 8
    assert sequence.pause == 8
    del sequence.pause
    assert vars(sequence) == {}
    with pytest.raises(AttributeError):
        sequence.running = True  # It stands for a property that cannot be set.


def test_old_submodules_are_reached_by_every_form_of_import():
    assert run_alone(
        """
        import eagle3_gguf.chat.tools.hermes
        from eagle3_convert import blocks, gguf_header
        from eagle3_gguf.planning import curve
        import eagle3_gguf.llama.quantize as quantize
        found = eagle3_gguf.chat.tools.hermes, gguf_header, curve, quantize, blocks.facts, eagle3_gguf.known
        print(*(each.__name__ for each in found))
        """
    ) == [
        "eagle3_gguf.text.tools.hermes",
        "eagle3_convert.readers.gguf_header",
        "eagle3_gguf.decoding.planning.cost_curve",
        "eagle3_gguf.models.quantize",
        "eagle3_convert.block.facts",
        "eagle3_gguf.models.known",
    ]


def test_a_star_import_gives_every_released_name():
    for module in MOVES.modules - {"eagle3_convert", "eagle3_gguf"}:
        imported = {}
        exec(f"from {module} import *", imported)
        released = {each.partition(":")[2] for each in RELEASED if re.fullmatch(rf"{module}:\w+", each)}
        assert released <= imported.keys(), module


def test_what_was_never_released_is_missing_in_the_usual_way():
    for module in ("eagle3_gguf.planning.costs_curve", "eagle3_convert.blocks.common", "eagle3_gguf.nothing"):
        with pytest.raises(ModuleNotFoundError, match=module):
            importlib.import_module(module)
    for module in ("eagle3_gguf", "eagle3_gguf.planning", "eagle3_gguf.models"):
        with pytest.raises(AttributeError, match=f"module '{module}' has no attribute 'nothing'"):
            resolve(f"{module}:nothing")


def test_a_module_with_old_names_keeps_its_source_and_survives_a_reload():
    assert run_alone(
        """
        import importlib, inspect, eagle3_gguf.drafters.protocol as module
        importlib.reload(module)
        print(type(module.__loader__).__name__, module.Reach is module.DraftLimits)
        print("class DraftLimits" in inspect.getsource(module))
        """
    ) == ["SourceFileLoader", "True", "True"]


def test_a_pickle_of_an_old_class_path_loads():
    entry = resolve("eagle3_convert.readers.manifest:TensorEntry")
    assert pickle.loads(b"ceagle3_convert.manifest\nEntry\n.") is entry
    sampling = resolve("eagle3_gguf.config.sampling:Sampling")(temperature=0.5)
    released = pickle.dumps(sampling, 0).replace(b"eagle3_gguf.config.sampling", b"eagle3_gguf.settings")
    assert b"eagle3_gguf.settings" in released
    assert pickle.loads(released) == sampling


def test_an_old_name_imports_its_module_only_when_it_is_used():
    program = """
        import sys, eagle3_gguf.llama, eagle3_gguf.loading, eagle3_gguf.models, eagle3_gguf.drafters.block
        import eagle3_gguf.chat.tools
        watched = {"llama_cpp", "torch", "eagle3_gguf._legacy", "eagle3_gguf.models.cache"}
        print(*watched & set(sys.modules), "|")
        eagle3_gguf.models.cache_folder
        print(*watched & set(sys.modules))
        """
    assert run_alone(program) == ["|", "eagle3_gguf.models.cache"]


def paths_in(tree):
    """Yields the dotted paths that code imports, reads from an imported module, or spells in a string."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {each.asname or each.name: each.name for each in node.names}
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
            yield from (f"{node.module}.{each.name}" for each in node.names)
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id=name)) if name in imported:
                yield f"{imported[name]}.{node.attr}"
            case ast.Constant(value=str(text)):
                for module, names in re.findall(r"from (eagle3_[\w.]+) import (\w+(?:, \w+)*)", text):
                    yield from (f"{module}.{name}" for name in names.split(", "))
                yield from re.findall(r"\beagle3_(?:gguf|convert)(?:\.\w+)+", text)


def old_paths_in(source):
    old = {each for each in MOVES.modules if not has_source(each)}
    old |= {f"{module}.{name}" for module, names in MOVES.names.items() for name in names}
    # A logger keeps its released name, which is not an import.
    tree = ast.parse(re.sub(r'(getLogger\(|logger=)"[\w.]+"', r'\1""', source))
    paths = [each.split(".") for each in paths_in(tree)]
    return old & {".".join(parts[: end + 1]) for parts in paths for end in range(len(parts))}


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import eagle3_gguf.settings", "eagle3_gguf.settings"),
        ("from eagle3_convert import hub", "eagle3_convert.hub"),
        ("def f():\n    from eagle3_gguf.models import Models", "eagle3_gguf.models.Models"),
        ("from eagle3_gguf import loading as x\nx.Pair", "eagle3_gguf.loading.Pair"),
        ("patch('eagle3_gguf.sizing.available_memory')", "eagle3_gguf.sizing"),
        ("run('from eagle3_gguf.loading import load, Files')", "eagle3_gguf.loading.Files"),
    ],
)
def test_a_planted_old_path_is_found(source, found):
    assert old_paths_in(source) == {found}


@pytest.mark.slow
def test_todays_code_uses_no_old_path():
    folders = [ROOT / name for name in ("convert/eagle3_convert", "eagle3_gguf", "scripts", "tests")]
    files = [path for each in folders for path in each.rglob("*.py") if Path(__file__).parent != path.parent]
    assert len(files) > 300
    found = {str(path.relative_to(ROOT)): old_paths_in(path.read_text(encoding="utf-8")) for path in files}
    assert {path: old for path, old in found.items() if old} == {}
