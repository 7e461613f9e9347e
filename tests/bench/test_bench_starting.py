"""The benchmark of a server's start, on a stand-in that loads for a second."""

import re
import shlex
import sys

import jax
from support.probes import finish, start_python

SERVER = r"""
import http.server, sys, time
ready = time.monotonic() + 1

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200 if time.monotonic() > ready else 503)
        self.end_headers()
        self.wfile.write(b'data: {"choices": [{"delta": {"content": "Blue"}}]}\n\n')

http.server.HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
"""


def start(program):
    command = shlex.join([sys.executable, "-c", program])
    return start_python(jax.devices("cpu")[0], "-m", "jax_moe_offload.bench.starting", "--repeats=1", command)


def test_the_time_runs_until_the_first_answer():
    assert float(re.match(r"([\d.]+) s, from", finish(start(SERVER)))[1]) >= 1


def test_a_server_that_ends_is_quoted():
    process = start("raise SystemExit('no such' + ' model')")
    assert "no such model" in process.communicate(timeout=120)[1] and process.returncode == 1
