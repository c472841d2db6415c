"""Lays out files as Ollama, llama.cpp and LM Studio do after a download."""

import hashlib
import json
import os

COMMIT = "c" * 40


def store_variables(folder):
    """Returns the environment in which every other program's store is under `folder`."""
    return {
        "OLLAMA_MODELS": folder / "ollama",
        "LLAMA_CACHE": folder / "llama.cpp",
        "EAGLE3_GGUF_LM_STUDIO": folder / "lm-studio",
    }


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def add_to_ollama(store, name, **layers):
    """Adds the manifest `name`, which is HOST/NAMESPACE/MODEL/TAG, and returns the first layer's blob."""
    digests = {kind: hashlib.sha256(data).hexdigest() for kind, data in layers.items()}
    blobs = [write(store / "blobs" / f"sha256-{digests[kind]}", data) for kind, data in layers.items()]
    listed = [
        {
            "mediaType": f"application/vnd.ollama.image.{kind}",
            "digest": f"sha256:{digests[kind]}",
            "size": len(data),
        }
        for kind, data in layers.items()
    ]
    write(store / "manifests" / name, json.dumps({"schemaVersion": 2, "layers": listed}).encode())
    return blobs[0] if blobs else None


def add_as_llama_cpp(cache, repo, file, data, commit=COMMIT):
    """Follows common/hf-cache.cpp of the pinned llama.cpp, whose layout is that of Hugging Face's client."""
    folder = cache / f"models--{repo.replace('/', '--')}"
    write(folder / "refs" / "main", commit.encode())
    blob = write(folder / "blobs" / hashlib.sha256(data).hexdigest(), data)
    (link := folder / "snapshots" / commit / file).parent.mkdir(parents=True, exist_ok=True)
    if not link.exists():
        link.symlink_to(os.path.relpath(blob, link.parent))
    return link


def add_as_older_llama_cpp(cache, repo, file, data):
    manifest = {"ggufFile": {"rfilename": file, "size": len(data)}}
    write(cache / f"manifest={repo.replace('/', '=')}=latest.json", json.dumps(manifest).encode())
    return write(cache / f"{repo}/{file}".replace("/", "_"), data)


def add_to_lm_studio(models, repo, file, data):
    return write(models / repo / file, data)


def contents(*folders):
    """Returns every file under the folders, with its bytes and its time of change."""
    files = (path for folder in folders for path in folder.rglob("*") if not path.is_dir())
    return {path: (path.read_bytes(), path.lstat().st_mtime_ns) for path in files}
