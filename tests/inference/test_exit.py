"""A process that ends straight after a request."""

import subprocess
import sys

from tests.support.gateway import Gateway

PROGRAM = """
import asyncio, atexit, sys, time

waking = []
atexit.register(lambda: print(len(waking)))  # the first to register is the last to run

from redea.inference.transport import HttpTransport
from redea.settings.declare import Settings

class Loop(asyncio.SelectorEventLoop):
    def call_soon_threadsafe(self, *args, **options):
        waking.append(1)
        handle = super().call_soon_threadsafe(*args, **options)
        time.sleep(0.1)  # as on a busy machine
        waking.pop()
        return handle

async def ask():
    async with HttpTransport(Settings(), {}).request("GET", sys.argv[1], {}, b"") as response:
        assert response.status == 200

Loop().run_until_complete(ask())
"""


def test_python_does_not_end_while_the_http_librarys_thread_is_inside_it(redea):
    gateway = Gateway(redea, [], lambda _: (200, []))
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, gateway.url]) == b"0\n"
