"""Checkpoints and exports on a real S3 server, which is SeaweedFS.

They go through tensorflow-io under `make test-oldest`, and through s3fs anywhere else.
"""

import collections
import contextlib
import http.client
import http.server
import itertools
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import urllib.request

import pytest
import tensorflow as tf

from tests.helpers import COMMAND, run_python
from tools import conda_forge

pytestmark = pytest.mark.slow
SERVICES = ["master", "volume", "filer", "s3"]


def endpoint(address):
    return {"S3_ENDPOINT": address, "AWS_ENDPOINT_URL": address}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The environment of a client that reaches this server, with its bucket `bucket`, alone."""
    tmp_path = tmp_path_factory.mktemp("s3")
    weed = shutil.which("weed") or conda_forge.prefix_of("seaweedfs", "4.18") / "bin/weed"
    names = [f"{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [weed, "server", "-s3", f"-dir={tmp_path}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=30", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    bucket = f"http://127.0.0.1:{ports['filer.port']}/buckets/bucket/"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=tmp_path, env=os.environ | keys, stderr=output) as server,
    ):
        try:
            for attempt in itertools.count():
                assert server.poll() is None and attempt < 450, log.read_text()[-3000:]
                with contextlib.suppress(OSError):
                    socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
                    direct.open(urllib.request.Request(bucket, method="POST"), timeout=9)
                    break
                time.sleep(0.2)
            yield keys | {
                **endpoint(f"http://127.0.0.1:{ports['s3.port']}"),
                "AWS_MAX_ATTEMPTS": "1",
                "AWS_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()


def test_checkpoints_and_exports_on_s3(s3, tmp_path):
    code = """
        import os, pathlib, sys, numpy as np, pytest, tensorflow as tf, mxrec
        from mxrec._checkpoint import files
        from tests.models import batch, click_model, model_state, train
        DATA = "variables.data-00000-of-00001"
        model, other, place = click_model(1), click_model(2), "s3://bucket/run[1]"
        for number, delta in enumerate([False, True, False, True]):
            train(model, [number])
            folder = mxrec.save_checkpoint(model, place, delta=delta, max_to_keep=1)
        for name in ("manifest.json", "dense.bin"):
            kept = [name in files.entries(f"{place}/checkpoint-00000{n}") for n in range(1, 5)]
            assert kept == [False, False, True, True], kept
        assert mxrec.restore_checkpoint(other, place) == 4
        np.testing.assert_equal(model_state(other), model_state(model))
        assert mxrec.restore_checkpoint(other, folder) == 4
        with pytest.raises(tf.errors.NotFoundError, match="holds no checkpoint"):
            mxrec.restore_checkpoint(other, "s3://bucket/absent")

        tools, key = mxrec.checkpoints, int(model.get_layer("users").table.export()[0][0])
        shared = "s3://bucket/operated"
        for number in 4, 5:
            train(other, [number])
            mxrec.save_checkpoint(other, shared, delta=True)
        assert tools.diff(shared, 5, 6)[0].changed > 0
        assert tools.erase(shared, "users", [key]).found == 1
        tools.rollback(shared, 5)
        assert mxrec.restore_checkpoint(other, shared) == 5
        assert not (users := other.get_layer("users").table).contains([key])
        for ending in "parquet", "npz", "csv":
            assert tools.dump(shared, "users", output=f"{shared}.{ending}").rows == users.size()

        for call in mxrec.save_checkpoint, mxrec.restore_checkpoint:
            with pytest.raises(tf.errors.OpError) as caught:
                call(other, "s3://mistyped/run")
            assert not isinstance(caught.value, tf.errors.NotFoundError)

        for each in (click_model(3), model):
            mxrec.export_model(each, "s3://bucket/served")
        os.makedirs(f"{sys.argv[1]}/variables")
        for name in "saved_model.pb", "variables/variables.index", f"variables/{DATA}":
            with files.reading(f"s3://bucket/served/{name}") as file:
                pathlib.Path(sys.argv[1], name).write_bytes(file.read())
        served = tf.saved_model.load(sys.argv[1])
        np.testing.assert_allclose(served.serve(batch(0)[0]), model(batch(0)[0]), atol=1e-6)

        files.rename(f"{folder}/manifest.json", f"{folder}/unfinished")
        assert mxrec.restore_checkpoint(other, place) == 3
        files.remove(f"{place}/checkpoint-000003/dense.bin")
        with pytest.raises(tf.errors.DataLossError, match="dense.bin is missing"):
            mxrec.restore_checkpoint(other, place)
        print("done", flush=True)
        os._exit(0)  # tensorflow-io's S3 client can crash while the process winds down.
    """
    assert run_python(code, tmp_path / "downloaded", **s3).stdout == "done\n"


@contextlib.contextmanager
def failing_proxy(address, orders):
    """It refuses the requests that match the pattern in the file `orders`.

    A request is matched as its number since that file changed, its method and its path.
    """
    counts = collections.defaultdict(itertools.count)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, data = 403, [("Content-Length", "0")], b""
            pattern = orders.read_text()
            request = f"{next(counts[pattern])} {self.command} {self.path}"
            if not (pattern and re.search(pattern, request)):
                with contextlib.closing(http.client.HTTPConnection(address)) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    answer = server.getresponse()
                    status, data = answer.status, answer.read()
                headers = [h for h in answer.getheaders() if h[0] != "Transfer-Encoding"]
                if answer.getheader("Content-Length") is None:
                    headers.append(("Content-Length", str(len(data))))
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


def test_an_outage_is_not_taken_for_an_absence(s3, tmp_path):
    code = """
        import os, pathlib, sys, pytest, tensorflow as tf, mxrec
        from tests.helpers import sgd_layer, step
        layer, place, orders = sgd_layer(), "s3://bucket/runs/first", pathlib.Path(sys.argv[1])
        for _ in range(2):
            step(layer, lambda: layer([1]))
            mxrec.save_checkpoint(layer, place)
        for failing in "checkpoint-000002", "first", "runs", "bucket":
            orders.write_text(failing)
            with pytest.raises(tf.errors.OpError) as caught:
                mxrec.restore_checkpoint(layer, place)
            assert not isinstance(caught.value, tf.errors.NotFoundError), failing
        orders.write_text("")
        assert mxrec.restore_checkpoint(layer, place) == 2
        with pytest.raises(tf.errors.NotFoundError, match="holds no checkpoint"):
            mxrec.restore_checkpoint(layer, "s3://bucket/other/runs")
        print("done", flush=True)
        os._exit(0)
    """
    run_through_proxy(code, s3, tmp_path)


def run_through_proxy(code, s3, folder):
    (orders := folder / "orders").write_text("")
    with failing_proxy(s3["S3_ENDPOINT"].removeprefix("http://"), orders) as address:
        assert run_python(code, orders, **s3 | endpoint(address)).stdout == "done\n"


@pytest.mark.skipif(tf.__version__.startswith("2.16."), reason="It is for s3fs.")
def test_no_failing_request_loses_a_checkpoint_or_restores_an_older_one(s3, tmp_path):
    code = """
        import itertools, pathlib, sys, tensorflow as tf, mxrec
        from tests.helpers import rows, sgd_layer
        layer, reader = sgd_layer(name="items"), sgd_layer(name="items")
        place, orders = "s3://bucket/sweep", pathlib.Path(sys.argv[1])

        def fails(action, pattern):
            orders.write_text(pattern)
            try:
                action()
            except tf.errors.OpError as error:
                assert not isinstance(error, tf.errors.NotFoundError | tf.errors.DataLossError)
                return True
            finally:
                orders.write_text("")
            return False

        def save():
            mxrec.save_checkpoint(layer, place, max_to_keep=1)

        layer.table.assign([0], [[-1]])
        save()
        last, raised = -1, 0
        for number in range(0, 90, 2):
            layer.table.assign([0], [[number]])
            raised += (failed := fails(save, f"^{number} "))
            mxrec.restore_checkpoint(reader, place)
            assert rows(reader)[0][0] in ((last, number) if failed else (number,)), number
            last = rows(reader)[0][0]
        assert raised > 10
        for number in itertools.count():
            reader = sgd_layer(name="items")
            if not fails(lambda: mxrec.restore_checkpoint(reader, place), f"^{number} (?#read)"):
                break
            assert rows(reader) == {}
        assert number > 5 and rows(reader) == {0: [last]}
        print("done")
    """
    run_through_proxy(code, s3, tmp_path)
    report = run_python(COMMAND, "inspect", "s3://bucket/sweep", **s3).stdout
    assert "checksums verified" in report


@pytest.mark.skipif(tf.__version__.startswith("2.16."), reason="KServe needs a newer protobuf.")
def test_a_server_loads_an_export_and_follows_checkpoints_in_a_bucket(s3):
    from tests.serving.servers import serving

    code = """
    import keras, mxrec
    layer = mxrec.SparseEmbedding(1)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    mxrec.export_model(model, "s3://bucket/live", live=True, version=7)
    for key in 1, 2:
        layer.table.assign([key], [[key]])
        mxrec.save_checkpoint(model, "s3://bucket/followed", delta=True)
    """
    run_python(code, **s3)
    with serving("s3://bucket/live", "--follow", "s3://bucket/followed", **s3) as server:
        assert server.predict({"instances": [1, 2, 3]}) == {"predictions": [[1], [2], [0]]}
