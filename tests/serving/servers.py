"""A real `mxrec serve` on a free port of the loopback interface, and real clients for it."""

import contextlib
import json
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import COMMAND, process_environment

TRITON = [Path(sys.prefix, "triton/bin/python"), "-I", Path(__file__).with_name("triton_client.py")]


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        line = process.stdout.readline()
        assert line, self.log()
        self.http, self.grpc = re.findall(r"127\.0\.0\.1:\d+", line)

    def log(self):
        return Path(self._log.name).read_text()

    def curl(self, path, body=None, *options):
        """Returns the status and the text."""
        body = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        command = ["curl", "-sS", "--noproxy", "*", "-m", "60", "-w", "%{http_code}", *options]
        command += [f"http://{self.http}{path}", *(["--data-binary", "@-"] * (body is not None))]
        text = subprocess.run(command, input=body, capture_output=True, check=True).stdout.decode()
        return int(text[-3:]), text[:-3]

    def predict(self, body, name="model"):
        status, text = self.curl(f"/v1/models/{name}:predict", body)
        assert status == 200, text
        return json.loads(text)

    def metrics(self):
        families = text_string_to_metric_families(self.curl("/metrics")[1])
        return {(x.name, *x.labels.values()): x.value for f in families for x in f.samples}

    def start_triton(self, protocol, *arguments):
        """See triton_client.py."""
        address = self.grpc if protocol == "grpc" else self.http
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([*TRITON, protocol, address, *arguments], **pipes)

    def triton(self, protocol, calls):
        with self.start_triton(protocol) as client:
            return pickle.loads(client.communicate(pickle.dumps(calls), 120)[0])


@contextlib.contextmanager
def serving(*arguments, **changes):
    command = [sys.executable, "-c", COMMAND, "serve", *map(str, arguments), "--port", "0"]
    environment = process_environment(TF_CPP_MIN_LOG_LEVEL="3", **changes)
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment
        ) as process,
    ):
        try:
            yield Server(process, log)
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
