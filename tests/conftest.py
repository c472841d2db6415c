import os
import signal
from types import SimpleNamespace

import openai
import pytest

import llama_source
import rpc_workers
import tiny_models
import with_fixed_costs
from eagle3_convert import convert_drafter, convert_target
from eagle3_gguf import Engine
from eagle3_gguf.kernels.backend import TYPES
from eagle3_gguf.llama.devices import backend_names
from eagle3_gguf.models.defaults import DEFAULT_TARGET
from serving import start_server
from support import FixedCosts


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Conversions are made afresh by the code under test, and the user's own are left alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EAGLE3_GGUF_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def every_type_wins():
    """What the tests cover must not hang on a timing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("eagle3_gguf.llama.model.types_to_take", lambda *_: list(TYPES))
        yield


@pytest.fixture(scope="session", autouse=True)
def fixed_costs():
    """Nor must what the planner chooses. Commands that run in a process of their own measure as usual."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("eagle3_gguf.decoding.planning.saved_costs.CostModel", FixedCosts)
        patch.setattr("eagle3_gguf.decoding.planning.saved_costs.BUDGET_SECONDS", 0)
        yield


@pytest.fixture(scope="session", autouse=True)
def ordinary_signals():
    """A run in the background ignores these, and its children would too."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A target with a drafter that is often right and one that is random. Tests must not change them."""
    folder = tmp_path_factory.mktemp("tiny")
    model = tiny_models.target()
    paths = SimpleNamespace(model=model, folder=model.save(folder / "target"), target=folder / "target.gguf")
    convert_target(paths.folder, paths.target, "f32")
    for name, drafter in (("good", tiny_models.good_drafter(model)), ("random", tiny_models.drafter(model))):
        setattr(paths, f"{name}_folder", drafter.save(folder / name))
        setattr(paths, name, folder / f"{name}.gguf")
        convert_drafter(folder / name, paths.target, folder / f"{name}.gguf", "f32")
    return paths


@pytest.fixture(scope="session")
def drafting(tiny):
    with Engine(tiny.target, tiny.good, chain=4, threads=1) as engine:
        yield engine


@pytest.fixture(scope="session")
def planned(tiny):
    with Engine(tiny.target, tiny.good, threads=1) as engine:
        yield engine


@pytest.fixture(scope="session", params=["drafting", "planned"])
def speculating(request):
    """With chains, and with trees and the lookup."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def plain(tiny):
    with Engine(tiny.target, no_draft=True, threads=1) as engine:
        yield engine


@pytest.fixture(scope="session")
def smollm():
    """The 135M model, with the drafter that it gets by default."""
    with Engine(DEFAULT_TARGET, ctx_size=2048, chain=3) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(tiny):
    flags = ["-m", tiny.target, "-md", tiny.good, "-t", 1, "-c", 1024, "--alias", "org/tiny"]
    with start_server(*flags, program=(with_fixed_costs.__file__,)) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as official:
        yield official


@pytest.fixture(scope="session")
def llama_sources():
    return llama_source.fetch_sources()


@pytest.fixture(scope="session")
def llama_server():
    path = os.environ.get("LLAMA_SERVER", str(llama_source.SERVER))
    if not os.path.exists(path):
        if os.environ.get("CI"):
            pytest.fail(f"{path} has not been built")
        pytest.skip("build llama-server first: python scripts/llama_source.py --server")
    return path


@pytest.fixture(scope="session")
def start_worker():
    if not (llama_source.WORKER.exists() and "RPC" in backend_names()):
        if os.environ.get("CI"):
            pytest.fail("the RPC worker has not been built, or the engine was built without RPC")
        pytest.skip("needs an engine with RPC, and python scripts/llama_source.py --server")
    return rpc_workers.start_worker


@pytest.fixture(scope="module")
def workers(start_worker):
    """For --rpc. They are also the only devices with memory of their own that every machine has."""
    with start_worker() as first, start_worker() as second:
        yield [str(first), str(second)]
