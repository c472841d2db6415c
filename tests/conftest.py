"""These fixtures give every test the same tiny models, engines and servers, and keep timings out of them."""

import os
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from eagle3_convert import convert_drafter, convert_target
from eagle3_gguf import Engine
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.config.limits import DRAFT_GRAPHS
from eagle3_gguf.llama.devices import backend_names
from eagle3_gguf.loading.layout import choose_layout
from eagle3_gguf.models.defaults import TARGET_OF_LONE_DRAFTER
from tests.support import llama_source, rpc_workers, tiny_assistants, tiny_models, with_fixed_costs
from tests.support.architectures import make_target
from tests.support.architectures_with_heads import WITH_HEADS, make_target_with_head
from tests.support.block_drafters import BUILDERS, converted
from tests.support.fixed_costs import FixedCosts
from tests.support.serving import start_server
from tests.support.stores import store_variables


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Gives the tests their own cache, so that they convert afresh, and empty stores of other programs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EAGLE3_GGUF_CACHE", str(tmp_path_factory.mktemp("cache")))
        for variable, folder in store_variables(tmp_path_factory.mktemp("stores")).items():
            patch.setenv(variable, str(folder))
        yield


@pytest.fixture(scope="session", autouse=True)
def fixed_costs():
    """Gives the planner fixed costs. Commands that run in a process of their own measure as usual."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("eagle3_gguf.decoding.planning.saved_costs.CostModel", FixedCosts)
        patch.setattr("eagle3_gguf.decoding.planning.saved_costs.BUDGET_SECONDS", 0)
        yield


@pytest.fixture(scope="session", autouse=True)
def ordinary_signals():
    """Restores SIGINT and SIGHUP, which a run in the background ignores, as its children then would."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a target, a drafter that is often right and one that is random. Tests must not change them."""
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
    """Gives an engine that drafts chains, and then one that drafts trees and uses the lookup."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=DRAFT_GRAPHS)
def graph(request):
    """Gives each value of --draft-graph in turn."""
    return request.param


@pytest.fixture(scope="session")
def plain(tiny):
    with Engine(tiny.target, no_draft=True, threads=1) as engine:
        yield engine


@pytest.fixture(scope="session")
def smollm():
    """Gives an engine for the 135M model, with the drafter that it gets by default."""
    with Engine(TARGET_OF_LONE_DRAFTER, ctx_size=2048, chain=3) as engine:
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
            pytest.fail("the RPC worker has not been built, or llama.cpp was built without RPC")
        pytest.skip("needs llama.cpp with RPC, and python scripts/llama_source.py --server")
    return rpc_workers.start_worker


@pytest.fixture(scope="module")
def workers(start_worker):
    """Gives two addresses for --rpc. No other device with memory of its own exists on every machine."""
    with start_worker() as first, start_worker() as second:
        yield [str(first), str(second)]


@pytest.fixture(scope="module")
def worker_names(workers):
    """Gives llama.cpp's device name for each of the two workers."""
    with ExitStack() as stack:
        yield [
            device.name
            for device in choose_layout(DeviceFlags.parse(rpc=workers), stack).placement.devices[:2]
        ]


@pytest.fixture
def on_workers(tiny, workers, worker_names):
    """Gives a function that starts an engine, by default on the first worker. It closes after the test."""
    with ExitStack() as stack:

        def on_workers(target=tiny.target, **flags):
            flags = {"rpc": workers, "device": worker_names[0], "threads": 1} | flags
            return stack.enter_context(Engine(target, tiny.good, **flags))

        yield on_workers


@pytest.fixture(scope="session")
def small_models(tiny, tmp_path_factory):
    """Gives draft models that have the tiny target's embedding and head, and so often agree with it."""
    folder = tmp_path_factory.mktemp("small")
    return {name: make_target(name, tiny, folder) for name in ("qwen2", "gemma3", "qwen35", "mamba")}


@pytest.fixture(scope="session")
def gemma(tiny, tmp_path_factory):
    """Gives a Gemma 4 and its assistant, which is often right. Tests must not change them."""
    folder, model = tmp_path_factory.mktemp("gemma"), tiny_assistants.gemma4(tiny.model)
    target = tiny_assistants.write_gemma4(model, tiny.target, folder / "gemma4.gguf")
    checkpoint = tiny_assistants.assistant(model).save(folder / "assistant")
    convert_drafter(checkpoint, target, assistant := folder / "assistant.gguf", "f32")
    return SimpleNamespace(model=model, target=target, assistant_folder=checkpoint, assistant=assistant)


@pytest.fixture(scope="session")
def targets_with_heads(tiny, tmp_path_factory):
    """Gives a target with an MTP head for each architecture whose head we use."""
    folder = tmp_path_factory.mktemp("heads")
    return {name: make_target_with_head(name, tiny, folder) for name in WITH_HEADS}


@pytest.fixture(scope="session")
def block_files(tiny, tmp_path_factory):
    """Gives the checkpoint folder and the GGUF of each kind of block drafter. Tests must not change them."""
    return {
        kind: converted(build(tiny.model), tiny.target, tmp_path_factory.mktemp("block"))
        for kind, build in BUILDERS.items()
    }
