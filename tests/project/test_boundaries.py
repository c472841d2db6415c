"""Some things are done in only one place. import-linter cannot see these, so the sources are searched."""

import re

import pytest

from tests.support.paths import ROOT

SOURCES = [*ROOT.glob("eagle3_gguf/**/*.py"), *ROOT.glob("convert/eagle3_convert/**/*.py")]
PROCESS_WIDE = (
    r"signal\.signal\(|os\.environ\[.*\] =|os\.environ\.(setdefault|update|pop)|os\._exit|os\.dup2|"
    r"llama_log_set|torch\.(manual_seed|set_num_threads)|threading\.stack_size|std(out|err)\.reconfigure|"
    r"disable_created_metrics|\.e3_watch|\(\"(backend_register|set_abort_callback|mallopt)\""
)


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (PROCESS_WIDE, r"eagle3_gguf/process/"),
        (r"architecture [=!]= \"(eagle3|dflash)\"", r".*/(eagle3|block)/"),
        (r"decode\(errors=|utf-8-sig|BOM_UTF", r"convert/eagle3_convert/files/text\.py"),
    ],
    ids=["process-wide state", "tests for a kind of drafter", "bytes to text"],
)
def test_it_is_done_only_in_its_home(pattern, home):
    found = [
        path.relative_to(ROOT).as_posix() for path in SOURCES if re.search(pattern, path.read_text("utf-8"))
    ]
    assert found
    assert [path for path in found if not re.match(home, path)] == []
