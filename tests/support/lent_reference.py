"""Lends this machine's reference to tests under an emulator, over the loopback address.

Extended precision is five sixths of the shared tests' time under qemu, and Windows has none.
"""

import os
import secrets
import threading
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import Client, Listener

VARIABLE = "LENT_REFERENCE"
ADDRESS = os.environ.pop(VARIABLE, None)  # not for the processes that tests start


@contextmanager
def lending(function):
    """Gives the environment for one process, in which `ask` then calls the function."""
    key = secrets.token_hex()

    def serve():
        with suppress(EOFError, OSError), listener.accept() as connection:
            while True:
                question = connection.recv_bytes()
                try:
                    connection.send(function(question))
                except Exception as error:
                    connection.send(error)

    with Listener(("127.0.0.1", 0), authkey=key.encode()) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield {VARIABLE: f"{listener.address[1]} {key}"}


@cache
def _connection():
    port, key = ADDRESS.split()
    return Client(("127.0.0.1", int(port)), authkey=key.encode())


def ask(question):
    _connection().send_bytes(question)
    answer = _connection().recv()
    if isinstance(answer, Exception):
        raise answer
    return answer
