"""Connects to llama.cpp's RPC servers, whose devices can then hold layers.

llama.cpp's client waits for ever on a worker that says nothing, and aborts the process from its own thread
when one goes away. So each worker is tried first, its connection gets time limits, and that abort becomes a
message.
"""

import os
import socket
import struct
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.ggml import bindings
from eagle3_gguf.llama import stored_graphs
from eagle3_gguf.llama.devices import Device, backend_names
from eagle3_gguf.process.aborts import explain_abort
from eagle3_gguf.process.library import reinstall_command
from eagle3_gguf.process.llama_log import logging_call, take_error
from eagle3_gguf.process.pin import PINNED_VERSION

Address = tuple[str, int]

GREETING_SECONDS = 5
DEFAULT_SILENCE_SECONDS = 180
_SILENCE_VARIABLE = "EAGLE3_GGUF_RPC_TIMEOUT"
_PROTOCOL = (10, 0)
_HELLO = struct.pack("<BQ24x", 14, 24)
_HELLO_REPLY = struct.Struct("<QBB26x")
_RESET_ON_CLOSE = struct.pack("hh" if os.name == "nt" else "ii", 1, 0)
# A machine that vanishes is given up after about 20 seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPALIVE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}

_lock = threading.RLock()
_in_use: Counter[Address] = Counter()


def _silence_seconds() -> int:
    text = os.environ.get(_SILENCE_VARIABLE) or str(DEFAULT_SILENCE_SECONDS)
    if not (text.isdecimal() and len(text) < 7):
        raise Eagle3Error(f"{_SILENCE_VARIABLE} is {text!r}. Give up to 999999 seconds, or 0 for no limit.")
    return int(text)


def _describe_lost_worker() -> str:
    workers = " or ".join(f"{host}:{port}" for host, port in +_in_use)
    return (
        f"\nError: The RPC worker at {workers} went away, or was silent for too long, so the run ends here. "
        f"Start it again, or raise {_SILENCE_VARIABLE} if it is only slow.\n"
    )


def _resolve(host: str, port: int) -> Address:
    try:
        return socket.gethostbyname(host), port
    except (OSError, UnicodeError) as error:
        raise Eagle3Error(
            f"The RPC worker {host}:{port} has no IPv4 address ({error}). Check --rpc."
        ) from error


def _greet(address: Address, name: str) -> None:
    """Makes sure that a free worker of the pinned protocol version listens at `address`."""
    try:
        connection = socket.create_connection(address, GREETING_SECONDS)
    except OSError as error:
        raise Eagle3Error(
            f"Cannot reach the RPC worker {name}: {error.strerror or error}. Start ggml-rpc-server there, "
            "listening on that address and port."
        ) from error
    reply = b""
    with connection, connection.makefile("rb") as incoming:
        try:
            connection.sendall(_HELLO)
            reply = incoming.read(_HELLO_REPLY.size)
        except TimeoutError as error:
            # A busy worker answers later. After an ordinary close, that would kill it with SIGPIPE, but after
            # a reset it only gets an error.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            raise Eagle3Error(
                f"The RPC worker {name} did not answer within {GREETING_SECONDS} seconds. It serves one "
                "client at a time: end the other, or check that this is a ggml-rpc-server."
            ) from error
        except OSError:
            pass
    if len(reply) != _HELLO_REPLY.size or _HELLO_REPLY.unpack(reply) != (_HELLO_REPLY.size - 8, *_PROTOCOL):
        raise Eagle3Error(
            f"{name} is not an RPC worker of this engine's llama.cpp. Build ggml-rpc-server from the "
            f"sources of llama-cpp-python {PINNED_VERSION}."
        )


def _limit_waiting(address: Address, seconds: int) -> None:
    """Finds llama.cpp's socket to a worker, and gives it time limits. Windows cannot tell which it is."""
    with suppress(psutil.Error, OSError):
        for found in psutil.Process().net_connections("tcp4"):
            if found.raddr == address and found.fd >= 0:
                with socket.fromfd(found.fd, socket.AF_INET, socket.SOCK_STREAM) as connection:
                    connection.settimeout(None)  # Python's default timeout would make it non-blocking.
                    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    for name, value in _KEEPALIVE.items():
                        if hasattr(socket, name):
                            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


@contextmanager
def _connected(address: Address, name: str) -> Iterator[list[Device]]:
    seconds = _silence_seconds()
    with ExitStack() as stack:
        with _lock, logging_call():
            if not _in_use[address]:
                _greet(address, name)
            _in_use[address] += 1
            stack.callback(_in_use.subtract, [address])
            explain_abort("Remote RPC server", _describe_lost_worker)
            # The devices stay out of llama.cpp's registry, so only the models that name them use them.
            registry = bindings.add_rpc_server("{}:{}".format(*address))
            count = bindings.call("backend_reg_dev_count", registry) if registry else 0
            pointers = [bindings.call("backend_reg_dev_get", registry, index) for index in range(count)]
            # The connection lasts only as long as something uses it.
            if not (holder := pointers and bindings.call("backend_dev_init", pointers[0], None)):
                raise Eagle3Error(f"The RPC worker {name} offers no device: {take_error()}. Check its log.")
            stack.callback(bindings.call, "backend_free", holder)
            for pointer in pointers:
                stored_graphs.watch(pointer)
            if sys.platform != "win32":
                _limit_waiting(address, seconds)
            devices = [Device.at(pointer) for pointer in pointers]
        yield devices


def connect(workers: tuple[Address, ...], stack: ExitStack) -> list[Device]:
    """Returns the workers' devices, which stay connected until `stack` closes."""
    if workers and "RPC" not in backend_names():
        raise Eagle3Error(
            "--rpc needs a llama.cpp that was built with RPC. "
            f"Run `{reinstall_command([*backend_names(), 'RPC'])}`."
        )
    names: dict[Address, str] = {}
    for host, port in workers:
        if (address := _resolve(host, port)) in names:
            raise Eagle3Error(f"--rpc names the worker {names[address]} twice. Give each once.")
        names[address] = f"{host}:{port}"
    return [device for each in names.items() for device in stack.enter_context(_connected(*each))]
