"""The server admits only the keys, origins and hosts that its flags allow, and logs no prompt."""

import pytest

from tests.support.generation import greedy
from tests.support.prompts import chat_of
from tests.support.serving import CHAT, start_server

KEY = {"Authorization": "Bearer first"}
FRIEND = "http://localhost:3000"


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "my keys.txt").write_bytes(b"\xef\xbb\xbf# comment\r\n\r\n third \r\n")
    (folder / "t.jinja").write_text("{{ greeting }}{{ name }}{{ messages[-1].content }}")
    pasted = (
        "--jinja -fa on -b 2048 -ub 128 -np 2 -ngl 0 -cb --mlock --spec-type draft-eagle3 --draft-max 8 -t 1"
    )
    with start_server(
        *["-hf", tiny.target, "--spec-draft-model", tiny.good, *pasted.split()],
        *["--api-key", "first,second", "--api-key-file", folder / "my keys.txt"],
        *["--cors-origins", FRIEND, "--allow-host", "llm.example"],
        *["--temp", 0, "--repeat-penalty", 2, "-n", 12, "--chat-template-file", folder / "t.jinja"],
        *["--chat-template-kwargs", '{"greeting": "Dear ", "name": "Al"}'],
    ) as server:
        yield server


def test_pasted_flags_set_defaults_that_a_request_can_override(guarded, plain):
    def text(**fields):
        request = {"messages": [{"role": "user", "content": "!"}], **fields}
        return guarded.call(CHAT, request, KEY)[1]["choices"][0]["message"]["content"]

    assert text() == greedy(plain, "Dear Al!", raw=True, max_tokens=12, repeat_penalty=2).text
    overridden = text(
        max_tokens=40, repeat_penalty=1, chat_template_kwargs={"name": "{{ 7 }}", "messages": []}
    )
    assert overridden == greedy(plain, "Dear {{ 7 }}!", raw=True, max_tokens=40).text
    props = guarded.call("/props", headers=KEY)[1]
    assert (props["total_slots"], props["model_alias"]) == (2, "target.gguf")
    assert "no effect here: --mlock, --draft-max." in guarded.log.read_text()


def test_only_health_and_the_page_need_no_key(guarded):
    paths = ("/health", "/", "/props", "/metrics", "/v1/models", "/openapi.json", "/absent")
    assert [guarded.call(path)[0] for path in paths] == [200, 200] + [401] * 5
    for wrong in ("Bearer firs", "Bearer first,second", "Bearer ", "first", "Bearer é", "Bearer # comment"):
        status, body = guarded.call(CHAT, chat_of(), {"Authorization": wrong})
        assert (status, body["error"]["code"]) == (401, "invalid_api_key")
    for right in (KEY, {"Authorization": "bearer second"}, {"X-Api-Key": "third"}):
        assert guarded.call(CHAT, chat_of(), right)[0] == 200


def test_a_foreign_origin_is_refused_unless_allowed(server, guarded):
    for origin in ("http://other.example", "null", FRIEND, f"{server.url}.other.example"):
        assert server.call(CHAT, chat_of(), {"Origin": origin})[0] == 403
    assert server.call("/props", headers={"Origin": server.url})[0] == 200
    assert guarded.call("/health", headers={"Origin": "http://localhost:3001"})[0] == 403
    asking = {
        "Origin": FRIEND,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    for method, body, headers in (("OPTIONS", None, asking), ("POST", chat_of(), KEY | {"Origin": FRIEND})):
        with guarded.sending(CHAT, body, headers, method) as connection:
            response = connection.getresponse()
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, FRIEND)


def test_a_foreign_host_is_refused_on_loopback(guarded):
    def status(host):
        return guarded.call("/health", headers={"Host": host})[0]

    assert set(map(status, ("localhost", "LOCALHOST:1", "[::1]:8080", "127.0.0.1", "llm.example:443"))) == {
        200
    }
    foreign = ("other.example", "localhost.other.example", "127.0.0.1.other.example", "x@localhost", "[", "")
    assert set(map(status, foreign)) == {403}


def test_opening_up_without_a_key_warns(server, tiny):
    assert "Listening on http://127.0.0.1:" in server.log.read_text()
    assert "Anyone" not in server.log.read_text()
    with start_server("-m", tiny.target, "--host", "0.0.0.0", "--no-draft") as wide:
        assert "Anyone who can reach 0.0.0.0" in wide.log.read_text()
        assert wide.call("/health", headers={"Host": "box.example"})[0] == 200


def test_prompts_stay_out_of_the_log(server):
    secret = "my-secret-words"
    bodies = chat_of(secret, max_tokens=2), chat_of(secret * 999), chat_of(grammar=secret), secret.encode()
    assert [server.call(f"{CHAT}?q={secret}", body)[0] for body in bodies] == [200, 400, 400, 400]
    assert "Answered /v1/chat/completions" in server.log.read_text()
    assert secret not in server.log.read_text()
