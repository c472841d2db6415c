"""These fixtures give a test a stand-in for the hub, and caches and stores of its own."""

import pytest
from huggingface_hub import close_session, constants, hf_api

from tests.support.gguf_files import edit_gguf
from tests.support.hub import Hub


@pytest.fixture
def hub(tiny, tmp_path):
    """Gives a hub for commands that run with `hub.env`."""
    hub = Hub(tmp_path / "home")
    hub.publish("org/target", tiny.folder)
    hub.publish("org/drafter", tiny.good_folder)
    yield hub
    hub.stop()


@pytest.fixture(scope="session")
def versions(tiny, tmp_path_factory):
    """Gives the bytes of three GGUFs of the tiny target, which differ but have the same size."""
    folder = tmp_path_factory.mktemp("versions")
    return [edit_gguf(tiny.target, folder / name, {"general.name": name}).read_bytes() for name in "abc"]


@pytest.fixture
def here(hub, versions, monkeypatch):
    """Points this process at the hub, which also has a repository of GGUFs. `go_offline` cuts it off."""
    for variable, value in hub.env.items():
        monkeypatch.setenv(variable, str(value))
    endpoint = hub.env["HF_ENDPOINT"]
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HOME": str(hub.env["HF_HOME"]),
        "HF_HUB_CACHE": str(hub.env["HF_HUB_CACHE"]),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    hub.repos["org/t-GGUF"] = {"t-Q4_K_M.gguf": versions[0], "t-Q8_0.gguf": versions[1]}
    hub.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    close_session()  # A session keeps the proxy settings that it started with.
    yield hub
    close_session()
