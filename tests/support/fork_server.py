"""Starts `redea` commands by forking a process that has imported them already.

Imports are most of what a short command costs, and the tests run thousands. Each command is still
a process of its own, with its own variables, folder and streams.
"""

import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading

_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_")


class ForkServer:
    """Runs one command at a time. `environ` must have the locale that the commands will have."""

    def __init__(self, environ):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", __file__]
            self._process = subprocess.Popen(command, stdin=theirs, env=environ)
        self._environ, self._lock = environ, threading.Lock()

    def can_run(self, environ):
        """Whether it is free, and an interpreter with these variables would start as ours did."""
        names = [x for x in {*environ, *self._environ} if x.startswith(_READ_AT_START)]
        is_same = all(environ.get(name) == self._environ.get(name) for name in names)
        return is_same and not self._lock.locked()

    def run(self, words, folder, environ):
        with self._lock, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            request = json.dumps([words, str(folder), {k: str(v) for k, v in environ.items()}])
            socket.send_fds(self._socket, [request.encode()], [out.fileno(), err.fileno()])
            pid = int(self._socket.recv(20))
            try:
                self._socket.recv(20, socket.MSG_PEEK)
            except BaseException:  # the test has timed out
                os.kill(pid, signal.SIGKILL)
                raise
            finally:
                status = int(self._socket.recv(20))
            out.seek(0)
            err.seek(0)
            return subprocess.CompletedProcess(words, status, out.read(), err.read())

    def close(self):
        self._socket.close()
        self._process.wait()


def _serve():
    """Returns only in a child, which then has the command's arguments and surroundings."""
    requests = socket.socket(fileno=os.dup(0))
    empty, writer = os.pipe()
    os.close(writer)
    os.dup2(empty, 0)
    os.close(empty)
    while True:
        request, streams, _, _ = socket.recv_fds(requests, 1 << 18, 2)
        if not request:
            sys.exit()
        if not (pid := os.fork()):
            break
        requests.send(b"%d" % pid)
        for stream in streams:
            os.close(stream)
        requests.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    requests.close()
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
        os.close(stream)
    words, folder, environ = json.loads(request)
    sys.argv[1:] = words
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)


if __name__ == "__main__":
    from redea.cli.main import main
    from redea.cli.table import COMMANDS, load_command

    for name in COMMANDS:
        load_command(name)
    for name in ("pyreqwest.client", "redea.sandbox.network.proxy"):
        importlib.import_module(name)
    gc.freeze()
    _serve()
    main()
