"""A server with several models loads the one that a request names, and unloads others to make room."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ollama
import pytest

from eagle3_convert import convert_target
from eagle3_gguf import Engine
from eagle3_gguf.loading.catalogue import name_of, requested_name
from tests.support import tiny_models, with_fixed_costs
from tests.support.commands import assert_refused, run_cli
from tests.support.generation import greedy
from tests.support.gguf_files import edit_gguf
from tests.support.serving import CHAT, start_server
from tests.support.stores import add_to_ollama

NAMES = ["one", "two", "maker/Three"]
MESSAGES = [{"role": "user", "content": "Tell me a story."}]
ENDLESS = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """Gives a folder with three different targets, and with files that are not targets."""
    scratch, folder = tmp_path_factory.mktemp("checkpoints"), tmp_path_factory.mktemp("my models")
    (folder / "maker").mkdir()
    for seed, name in enumerate(NAMES):
        convert_target(
            tiny_models.target(seed=seed).save(scratch / str(seed)), folder / f"{name}.gguf", "f32"
        )
    shutil.copy(tiny.good, folder / "drafter.gguf")
    shutil.copy(tiny.target, folder / "mmproj-one.gguf")
    (folder / "broken.gguf").write_bytes(tiny.target.read_bytes()[:999])
    return folder


@pytest.fixture(scope="module")
def texts(folder):
    def text(name):
        with Engine(folder / f"{name}.gguf", no_draft=True, threads=1) as engine:
            return greedy(engine, MESSAGES, max_tokens=20).text

    texts = {name: text(name) for name in NAMES}
    assert len(set(texts.values())) == len(NAMES)
    return texts


def serving(*flags, context=256):
    return start_server(*flags, "-t", 1, "-c", context, program=(with_fixed_costs.__file__,))


def with_free_memory(size):
    """Returns Python's arguments for a command that always finds this many bytes free."""
    patch = f"import eagle3_gguf.loading.memory_fit as fit; fit.available_memory = lambda: {size}"
    return "-c", f"{patch}\nimport eagle3_gguf.__main__"


@pytest.fixture(scope="module")
def pool(folder):
    with serving("--models-dir", folder, "--models-max", 2) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def ask(server, name):
    body = {
        "model": name,
        "messages": MESSAGES,
        "temperature": 0,
        "max_tokens": 20,
    }
    status, reply = server.call(CHAT, body)
    return reply["choices"][0]["message"]["content"] if status == 200 else (status, reply["error"]["message"])


def loaded(server):
    return [each["name"] for each in server.call("/api/ps")[1]["models"]]


def unload_all(server):
    for name in NAMES:
        assert server.call("/api/generate", {"model": name, "keep_alive": 0})[1]["done_reason"] == "unload"


def test_only_targets_are_listed_and_listing_loads_nothing(pool):
    unload_all(pool)
    assert [each["id"] for each in pool.call("/v1/models")[1]["data"]] == NAMES
    with closing(ollama.Client(pool.url)) as client:
        assert [each.model for each in client.list().models] == NAMES
        assert client.show("two").details.family == "llama"
    assert (
        pool.call("/health")[0] == pool.call("/metrics")[0] == pool.call("/v1/models/maker/three")[0] == 200
    )
    assert loaded(pool) == []
    assert "broken.gguf" in pool.log.read_text()


def test_the_named_model_answers_and_the_least_recently_used_leaves(pool, texts):
    unload_all(pool)
    for name in ("one", "two", "one", "maker/Three"):
        assert ask(pool, name) == texts[name]
    assert loaded(pool) == ["one", "maker/Three"]
    assert ask(pool, "TWO:latest") == ask(pool, "two.gguf") == texts["two"]
    assert ask(pool, None) == texts["one"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 2}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}),
        ("/v1/responses/input_tokens", {"input": "Hi"}),
        ("/v1/messages", {"messages": ENDLESS["messages"], "max_tokens": 2}),
        ("/v1/messages/count_tokens", ENDLESS),
        ("/v1/chat/completions/input_tokens", ENDLESS),
        ("/apply-template", ENDLESS),
        ("/completion", {"prompt": "Hi", "n_predict": 2}),
        ("/tokenize", {"content": "Hi"}),
        ("/detokenize", {"tokens": [70]}),
        ("/api/chat", {}),
        ("/api/generate", {"prompt": "Hi", "stream": False, "options": {"num_predict": 2}}),
        ("/props?model=two", None),
    ],
)
def test_every_route_takes_a_name(pool, path, body):
    unload_all(pool)
    assert pool.call(path, None if body is None else body | {"model": "two"})[0] == 200
    assert loaded(pool) == ["two"]


def test_a_request_cannot_name_a_path_or_a_download(pool, folder, tiny):
    for name in (str(tiny.target), str(folder / "one.gguf"), "../one", "drafter", "org/name"):
        assert ask(pool, name) == (404, "There is no such model. This server has one, two, maker/Three.")


def test_many_clients_each_get_their_own_models_text(pool, texts):
    names = NAMES * 6
    with ThreadPoolExecutor(7) as threads:
        assert list(threads.map(lambda name: ask(pool, name), names)) == [texts[name] for name in names]
    assert len(loaded(pool)) == 2
    pool.wait_for(processing=0)


@pytest.mark.slow
def test_a_busy_model_stays_while_an_idle_one_can_leave_and_is_otherwise_waited_for(folder, texts):
    with (
        serving("--models-dir", folder, "--models-max", 2, context=50_000) as server,
        ThreadPoolExecutor(1) as thread,
    ):
        with server.streaming(CHAT, ENDLESS | {"model": "one"}) as first:
            next(first)
            assert [ask(server, name) for name in NAMES[1:]] == [texts[name] for name in NAMES[1:]]
            assert loaded(server) == ["one", "maker/Three"]
            with server.streaming(CHAT, ENDLESS | {"model": "maker/Three"}) as second:
                next(second)
                waiting = thread.submit(ask, server, "two")
                while "one" in loaded(server):
                    next(first), next(second)
                server.wait_for(processing=2)
                assert not waiting.done()
                assert "choices" in next(first)
        assert waiting.result() == texts["two"]
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0


def test_a_wait_to_unload_a_busy_model_holds_up_no_other(folder, texts):
    with serving("--models-dir", folder, context=50_000) as server, ThreadPoolExecutor(1) as thread:
        with server.streaming(CHAT, ENDLESS | {"model": "one"}) as busy:
            next(busy)
            unloading = thread.submit(server.call, "/api/generate", {"model": "one", "keep_alive": 0})
            assert [ask(server, name) for name in NAMES] == [texts[name] for name in NAMES]
            assert not unloading.done()
        assert unloading.result()[0] == 200
        assert loaded(server) == NAMES[1:]


def test_a_model_that_cannot_load_displaces_none(tiny, tmp_path):
    odd = edit_gguf(tiny.target, tmp_path / "odd.gguf", {"tokenizer.ggml.pre": "unheard-of"})
    with serving("-m", tiny.target, "--alias", "main", "--add-model", odd, "--models-max", 1) as server:
        assert ask(server, "odd")[0] == 500
        assert loaded(server) == ["main"]


def test_a_model_that_would_not_fit_alone_displaces_none(tiny, tmp_path):
    deep, context = tmp_path / "deep.gguf", 32768
    convert_target(tiny_models.target(num_hidden_layers=100).save(tmp_path / "deep"), deep, "f32")
    with Engine(tiny.target, threads=1, ctx_size=context, parallel=-1, batch_size=512) as engine:
        program = with_free_memory(1.5 * engine.fit.footprint.total())
    flags = ["-m", tiny.target, "--alias", "main", "--add-model", deep, "-t", 1, "-c", context]
    with start_server(*flags, program=program) as server:
        status, message = ask(server, "deep")
        assert (status, loaded(server)) == (500, ["main"])
        assert "Lower -c" in message


def test_ollamas_models_are_warned_of_shared_by_their_tags_and_may_vanish(
    folder, texts, tmp_path, monkeypatch
):
    store, library = tmp_path / "ollama", "registry.ollama.ai/library"
    one, two = ((folder / f"{name}.gguf").read_bytes() for name in ("one", "two"))
    for tag in ("latest", "1b"):
        add_to_ollama(store, f"{library}/one/{tag}", model=one)
    blob = add_to_ollama(store, f"{library}/two/3b", model=two, system=b"Be brief.")
    add_to_ollama(store, f"{library}/lora/latest", model=one, adapter=b"weights")
    for variable, path in (("OLLAMA_MODELS", store), ("EAGLE3_GGUF_CACHE", "ours"), ("HF_HUB_CACHE", "hub")):
        monkeypatch.setenv(variable, str(tmp_path / path))
    with serving("--local-models", "--models-max", 2) as server:
        assert [ask(server, name) for name in ("one", "one:1b")] == [texts["one"]] * 2
        assert len(loaded(server)) == 1
        assert ask(server, "two") == texts["two"]
        assert ask(server, "three")[0] == 404
        server.call("/api/generate", {"model": "two", "keep_alive": 0})
        blob.unlink()
        status, message = ask(server, "two")
        assert (status, blob.name in message) == (500, True)
        assert "eagle3-gguf pull" in server.call("/api/pull", {"model": "three"})[1]["error"]
        log = server.log.read_text()
    for line in ("Modelfile of two:3b are not used", "lora:latest is left out", "asks for the model 'three'"):
        assert line in log


def test_a_tag_may_be_left_out_only_if_there_is_no_other():
    names = ["org/a:Q8_0", "org/b:Q8_0", "org/b:F16", "c"]
    found = [requested_name(name, names) for name in ("ORG/a", "org/b", "org/b:f16", "")]
    assert found == ["org/a:Q8_0", None, "org/b:F16", None]


def test_a_lost_file_with_a_drafter_is_named(tiny, folder, tmp_path):
    lost = shutil.copy(tiny.target, tmp_path / "lost.gguf")
    with serving(
        "-m", lost, "-md", tiny.good, "--add-model", folder / "two.gguf", "--models-max", 1
    ) as server:
        assert isinstance(ask(server, "two"), str)
        lost.unlink()
        status, message = ask(server, "lost")
        assert (status, str(lost) in message) == (500, True)


def test_the_current_folder_has_its_own_name(tiny, monkeypatch):
    monkeypatch.chdir(tiny.folder)
    assert name_of(".") == tiny.folder.name


def test_models_leave_to_stay_within_the_memory(folder, texts):
    with Engine(folder / "one.gguf", threads=1, ctx_size=256, parallel=-1, batch_size=512) as engine:
        size = engine.fit.footprint.total()
    program = with_free_memory(2.7 * size)
    with start_server("--models-dir", folder, "-t", 1, "-c", 256, program=program) as server:
        assert [ask(server, name) for name in NAMES] == [texts[name] for name in NAMES]
        assert loaded(server) == NAMES[1:]


def test_the_flags_of_one_model_apply_to_the_first_and_a_lost_file_fails_only_its_model(
    tiny, folder, texts, tmp_path
):
    lost = shutil.copy(folder / "two.gguf", tmp_path / "lost.gguf")
    added = ["--add-model", folder / "two.gguf", "--add-model", lost]
    with serving("-m", tiny.target, "-md", tiny.good, "--alias", "main", *added) as server:
        assert loaded(server) == ["main"]
        drafters = [server.call(f"/props?model={name}")[1]["drafting"]["drafter"] for name in ("", "two")]
        assert drafters == [str(tiny.good), None]
        lost.unlink()
        status, message = ask(server, "lost")
        assert (status, message.startswith("lost.gguf cannot be loaded.")) == (500, True)
        assert (ask(server, "main"), ask(server, "two")) == (texts["one"], texts["two"])
        body = {
            "model": "two",
            "prompt": "Hi",
            "stream": False,
            "keep_alive": 0,
            "options": {"num_predict": 2},
        }
        assert server.call("/api/generate", body)[1]["eval_count"] == 2
        assert loaded(server) == ["main"]


@pytest.mark.slow
def test_mistakes_in_the_flags_are_refused(tiny, folder, tmp_path):
    twin = shutil.copy(folder / "two.gguf", tmp_path / "one.gguf")
    (empty := tmp_path / "empty").mkdir()
    for flags, phrase in (
        (["--models-dir", empty], "has no model"),
        (["--models-dir", twin], "is not a folder"),
        (["--models-dir", folder, "-md", tiny.good], "Give that model with -m"),
        (
            ["--add-model", folder / "one.gguf", "--add-model", twin],
            "Two models would have the name one.gguf",
        ),
        (["--models-dir", folder, "--spec-type", "draft-mtp"], "Give that model with -m"),
        (["--local-models"], "There is no model to serve"),
    ):
        assert_refused(
            run_cli("serve", "--port", 0, *flags, env={"EAGLE3_GGUF_CACHE": empty, "HF_HUB_CACHE": empty}),
            phrase,
        )
