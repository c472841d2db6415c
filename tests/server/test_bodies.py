"""The server refuses malformed and oversized request bodies without failing."""

import json
import subprocess
import sysconfig
from pathlib import Path

import pytest

from eagle3_gguf.server.bodies import MAX_BODY_BYTES, MAX_NESTING
from tests.support.serving import CHAT, start_server


def nested(levels):
    return b'{"content": "[\\\\", "x": ' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"


@pytest.mark.parametrize(
    ("body", "status", "phrase"),
    [
        (b"\xef\xbb\xbf" + b'{"content": "\\"[[[' + b"[" * 99 + b'"}\r\n', 200, "tokens"),
        (nested(MAX_NESTING), 200, "tokens"),
        (nested(MAX_NESTING + 1), 400, "nests over"),
        (b"[" * 1_000_000, 400, "nests over"),
        (b"[" + b"[]," * 1_000_000 + b"1]", 400, "objects and arrays"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "over the limit"),
        (b"", 400, "not valid JSON"),
        (b'{"content": "\xff"}', 400, "not valid JSON"),
        (b'\xef\xbb\xbf{"content": "\xff"}', 400, "invalid unicode"),
        ('{"content": "a"}'.encode("utf-16"), 400, "not valid JSON"),
        (b'{"content": "\\ud800"}', 400, "not valid JSON"),
        (b'{"x": NaN}', 400, "not valid JSON"),
        (b'{"x": ' + b"9" * 9999 + b"}", 400, "not valid JSON"),
        (b"[]", 400, "The body is not valid"),
        (b'{"content": "' + b"a " * 600_000 + b'"}', 400, "over the limit"),
    ],
    ids=range(15),
)
def test_a_body_is_accepted_or_refused_with_its_cause(server, body, status, phrase):
    found, reply = server.call("/tokenize", body, {"Content-Type": "application/x-www-form-urlencoded"})
    assert found == status
    assert phrase in json.dumps(reply)


def test_a_large_body_is_refused_before_it_is_sent_or_if_it_hides_its_size(server):
    with server.sending(CHAT, b"", {"Content-Length": str(1 << 40)}) as connection:
        assert connection.getresponse().status == 413
    chunk = b"%x\r\n%s\r\n" % (MAX_BODY_BYTES + 1, b" " * (MAX_BODY_BYTES + 1))
    with server.sending(CHAT, chunk, {"Transfer-Encoding": "chunked"}) as connection:
        assert connection.getresponse().status == 413


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tiny, tmp_path):
    with start_server("-m", tiny.target, "-md", tiny.good, "-t", 1, "-c", 256, "-n", 8) as server:
        options = "--checks not_a_server_error,content_type_conformance,response_schema_conformance --seed 1"
        options += " --max-examples 25 --phases examples,fuzzing --suppress-health-check all --no-color"
        command = [
            Path(sysconfig.get_path("scripts"), "schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            *options.split(),
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        assert f"Answered {CHAT}" in server.log.read_text()
