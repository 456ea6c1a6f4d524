"""What real clients get from `mxrec serve`, for a stock export and for a live one."""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import assert_close, command
from tests.serving.servers import serving

pytestmark = pytest.mark.slow

# A float64 cannot tell the first two apart.
USERS = np.array([2**63 - 1, 2**63 - 2, -(2**63), 7])
ITEMS = np.array([b"", "né".encode(), b"a\0", b"\xff\xfe"], object)
HISTORY = [[2**63 - 1, 7], [], [5], [7, 7, -(2**63)]]
RAGGED = tf.ragged.constant(HISTORY, tf.int64)
PRICES = np.float32([[0.1], [2], [-3], [1e-8]])
FLAT = {
    "user-id": USERS,
    "item": ITEMS,
    "price": PRICES,
    "history_values": RAGGED.values.numpy(),
    "history_row_splits": RAGGED.row_splits.numpy(),
}
COLUMNS = {
    "user-id": USERS.tolist(),
    "item": ["", "né", "a\0", {"b64": base64.b64encode(ITEMS[3]).decode()}],
    "price": PRICES.tolist(),
    "history": HISTORY,
}


@pytest.fixture(scope="module")
def model():
    inputs = {
        "user-id": keras.Input((), dtype="int64", name="user-id"),
        "item": keras.Input((), dtype="string", name="item"),
        "price": keras.Input((1,), name="price"),
        "history": keras.Input((None,), dtype="int64", ragged=True, name="history"),
    }
    users, items = mxrec.SparseEmbedding(3, name="users"), mxrec.SparseEmbedding(3, name="items")
    for layer, ids in (users, USERS), (items, ITEMS):
        layer.table.assign(tf.constant(ids), np.random.default_rng(0).normal(size=(4, 3)))
    parts = (
        users(inputs["user-id"]),
        items(inputs["item"]),
        users(inputs["history"], combiner="sum"),
    )
    hidden = keras.layers.Dense(8, "relu")(keras.ops.concatenate([*parts, inputs["price"]], 1))
    return keras.Model(inputs, {"click-rate": keras.layers.Dense(1)(hidden), "user": parts[0]})


@pytest.fixture(scope="module")
def expected(model):
    inputs = {name: tf.constant(FLAT[name]) for name in ("user-id", "item", "price")}
    inputs["history"] = RAGGED
    return {name: x.numpy() for name, x in model(inputs).items()}


@pytest.fixture(scope="module", params=["stock", "live"])
def server(request, model, tmp_path_factory):
    users, folder = model.get_layer("users"), tmp_path_factory.mktemp("served")
    echoed = {"ids": tf.TensorSpec([None], tf.int64), "words": tf.TensorSpec([None], tf.string)}
    sparse = tf.SparseTensorSpec([None, None], tf.int64)
    endpoints = {
        "echo": (lambda inputs: inputs, [echoed]),
        "query": (lambda x: users(x["q"], combiner="sum", training=False), [{"q": sparse}]),
        "best": (
            lambda k: users.table.top_k([1.0, 0, 0], k)[1],
            [tf.TensorSpec([], tf.int64, "k")],
        ),
        "half": (lambda x: x * 2, [tf.TensorSpec([None], tf.bfloat16, "x")]),
    }
    mxrec.export_model(model, folder, version=2, endpoints=endpoints, live=request.param == "live")
    (folder / "3" / "variables").mkdir(parents=True)  # a version that is still being copied
    with serving(folder, "--max-values", 10_000, "--max-bytes", 1_000_000) as running:
        yield running


@pytest.mark.parametrize("protocol", ["grpc", "binary", "json"])
def test_tritonclient_gets_what_the_model_gives(server, expected, protocol):
    count = 3 if protocol == "json" else 4  # JSON cannot carry the last string.
    flat = {name: x[: count + name.endswith("splits")] for name, x in FLAT.items()}
    flat["history_values"] = FLAT["history_values"][: flat["history_row_splits"][-1]]
    echoed = {"ids": USERS, "words": ITEMS[:count]}
    calls = [
        ("infer", "model", flat, ["click-rate", "user"]),
        ("infer", "model", flat, ["user"]),
        ("infer", "model.echo", echoed, list(echoed)),
        ("infer", "model.echo", {name: x[:0] for name, x in echoed.items()}, list(echoed)),
        ("infer", "model.half", {"x": np.float32([1.5])}),
        ("get_model_metadata", "model"),
        ("is_server_live",),
        ("is_server_ready",),
        ("is_model_ready", "model.query"),
    ]
    (both, step), (one, _), (echo, _), (empty, _), (half, _), metadata, *health = server.triton(
        protocol, calls
    )
    for name, array in expected.items():
        assert_close(both[name], array[:count], 1e-6)
    np.testing.assert_equal(one, {"user": expected["user"][:count]})
    assert echo["ids"].tolist() == USERS.tolist() and empty["ids"].shape == (0,)
    assert list(map(tf.compat.as_bytes, echo["words"])) == list(ITEMS[:count])
    assert (half["output_0"].tolist(), step, health) == ([3], 0, [True] * 3)
    inputs = {x["name"]: (x["datatype"], list(map(int, x["shape"]))) for x in metadata["inputs"]}
    assert inputs.keys() == FLAT.keys()
    assert (inputs["item"], inputs["price"]) == (("BYTES", [-1]), ("FP32", [-1, 1]))


def test_curl_speaks_tensorflow_servings_protocol(server, expected):
    rows = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
    predictions = server.predict({"instances": rows})["predictions"]
    flat = {name: COLUMNS.get(name) or array.tolist() for name, array in FLAT.items()}
    for name, array in expected.items():
        assert_close([each[name] for each in predictions], array, 1e-6)
        for inputs in COLUMNS, flat:
            assert_close(server.predict({"inputs": inputs})["outputs"][name], array, 1e-6)
    echoed = {"ids": USERS.tolist(), "words": COLUMNS["item"]}
    assert server.predict({"signature_name": "echo", "inputs": echoed}) == {"outputs": echoed}
    assert server.predict({"instances": [1, 2.5]}, "model.half") == {"predictions": [2, 5]}
    best = server.predict({"inputs": 4}, "model.best")["outputs"]
    assert best == USERS[np.argsort(-expected["user"][:, 0])].tolist()
    query = {"q_indices": [[1, 0]], "q_values": [7], "q_dense_shape": [2, 1]}
    found = server.predict({"inputs": query}, "model.query")["outputs"]
    assert_close(found, [[0] * 3, expected["user"][3]], 0)


def test_metrics_count_requests_and_unknown_ids(server):
    before = server.metrics()
    server.predict({"inputs": COLUMNS | {"item": ["né", "x", "y", "z"]}})
    after = server.metrics()
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    assert grown["mxrec_request_seconds_count", "v1", "serving_default"] == 1
    for table, ids, unknown in ("users", 10, 1), ("items", 4, 3):
        counted = (
            grown["mxrec_table_ids_total", table],
            grown["mxrec_table_unknown_ids_total", table],
        )
        assert counted == (ids, unknown) and after["mxrec_table_keys", table] == 4
        assert 0 < after["mxrec_table_unknown_share", table] < 1
    assert after["mxrec_step",] == 0 and 0 < after["mxrec_step_age_seconds",] < 3600


def v2(**changes):
    ids = {"name": "ids", "shape": [1], "datatype": "INT64", "data": [1]} | changes
    return {"inputs": [ids, {"name": "words", "shape": [1], "datatype": "BYTES", "data": ["a"]}]}


def columns(**changes):
    return {"inputs": {name: x for name, x in (COLUMNS | changes).items() if x is not None}}


def splits(row_splits):
    return columns(history=None, history_values=[1, 2], history_row_splits=row_splits)


def sparse(indices, shape):
    inputs = {"q_indices": indices, "q_values": [7], "q_dense_shape": shape}
    return {"signature_name": "query", "inputs": inputs}


V1, V2 = "/v1/models/model:predict", "/v2/models/model.echo/infer"
BAD = [
    *((path, body, 400, "JSON|body") for path in (V1, V2) for body in (b"", b"{", b"\xff\xfe{")),
    (V1, b"[" * 5000, 400, "not JSON"),
    (V1, b'{"instances": [' + b"1" * 9000 + b"]}", 400, "not JSON"),
    (V1, [], 400, "either"),
    (V1, {"instances": []}, 400, "at least one"),
    (V1, {"instances": [1]}, 400, "name them"),
    (V1, {"instances": [{"a": 1}, 2]}, 400, "Every instance"),
    (V1, {"inputs": {"\ud800": 1}}, 400, "takes the inputs"),
    (V1, {"signature_name": ["x"], "inputs": 1}, 400, "no signature"),
    (V1, columns(price=None), 400, "takes the inputs"),
    (V1, columns(price=[1, 2, 3, 4]), 400, r"shape \[-1, 1\]"),
    (V1, columns(price=[[1], [2, 3]]), 400, "one length"),
    (V1, columns(price=[[1e300]] * 4), 400, "float32 cannot hold"),
    (V1, columns(price=[[1]] * 3), 400, "model refuses"),
    (V1, columns(price=json.loads("[" * 99 + "]" * 99)), 400, "one length"),
    (V1, columns(item=[1] * 4), 400, "takes strings"),
    (V1, columns(item=["\ud800"] * 4), 400, "UTF-8"),
    (V1, columns(item=[{"b64": "?"}] * 4), 400, "Base64"),
    (V1, columns(history=[1, 2, 3, 4]), 400, "a list for each"),
    (V1, columns(history=[[1] * 20_001] * 4), 400, "--max-values"),
    (V1, columns(history=[[1] * 1000, *[[]] * 1000]), 400, "longest"),
    (V1, splits([0, 2, 1, 2, 2]), 400, "never fall"),
    (V1, splits([0, 1, 2, 3, 9]), 400, "model refuses"),
    (V1, sparse([[0, 0]], [2**62, 1]), 400, "--max-values"),
    (V1, sparse([[0, 0]], [-1, 1]), 400, "No tensor"),
    (V1, sparse([[0, 0], [1, 0]], [2, 1]), 400, "an index for each"),
    (V1, {"signature_name": "best", "inputs": 200_000}, 400, "The answer has"),
    (V1, {"signature_name": "best", "inputs": 2**40}, 400, "at most 33,554,432"),
    (V1, sparse([[5, 0]], [2, 1]), 400, "model refuses"),
    *((V2, v2(data=[x]), 400, "takes integers") for x in (1.5, 4.6e18, "1", True, None, {})),
    (V2, v2(data=[2**63]), 400, "int64 cannot hold"),
    (V2, v2(data=[1, 2]), 400, "but data of"),
    (V2, v2(data=None), 400, "needs a list"),
    (V2, v2(datatype="FP64"), 400, "takes INT64"),
    (V2, v2(shape=[-1]), 400, "No tensor"),
    (V2, v2(shape=[2**40, 0], data=[]), 400, "--max-values"),
    (V2, v2(shape="x"), 400, "not an inference request"),
    (V2, v2(name="words"), 400, "takes the inputs"),
    (V2, v2(parameters={"binary_data_size": 8}), 400, "describes"),
    (V2, v2() | {"outputs": [{"name": "x"}]}, 400, "has the outputs"),
    (V2, b" " * 1_000_001, 413, "Too Large"),
    ("/v2/models/other/infer", v2(), 404, "model.echo"),
    ("/v2/models/model/versions/1/infer", v2(), 404, "no versions"),
    ("/v1/models/model:explain", {}, 400, "only predicts"),
    *((f"/v2/repository/models/model/{x}", {}, 400, "No client") for x in ("load", "unload")),
]


def test_a_bad_request_gets_its_cause_and_harms_no_other(server):
    good = server.predict(columns())

    def ask(path, body, status, cause):
        found, text = server.curl(path, body, "-H", "Content-Type: application/json")
        assert found == status and len(text) < 1200, (cause, text[:300])
        assert tf.strings.regex_full_match(text, f".*({cause}).*"), text
        assert server.predict(columns()) == good

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(ask, *zip(*BAD, strict=True)))
    for length in "x", "-1", "99999":
        header = f"Inference-Header-Content-Length: {length}"
        assert server.curl(V2, v2(), "-H", header)[0] == 400
    request = v2()
    request["inputs"][1]["parameters"] = {"binary_data_size": 5}
    head = json.dumps(request)
    header = f"Inference-Header-Content-Length: {len(head)}"
    assert "are not its 1 values" in server.curl(V2, head.encode() + b"\xff" * 5, "-H", header)[1]
    # A client hangs up in the middle of its request, and another before its answer.
    body = json.dumps(columns()).encode()
    for missing in 10, 0:
        with socket.create_connection(("127.0.0.1", int(server.http.split(":")[1]))) as client:
            start = (
                f"POST {V1} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body) + missing}\r\n\r\n"
            )
            client.sendall(start.encode() + body)
    assert server.predict(columns()) == good and "Traceback" not in server.log()


def test_a_bad_grpc_request_gets_its_cause(server):
    words = ITEMS[:1]
    cases = {
        "INVALID_ARGUMENT.*takes INT64": ("infer", "model.echo", {"ids": PRICES, "words": words}),
        "INVALID_ARGUMENT.*--max-values": (
            *("infer", "model.echo"),
            {"ids": np.arange(10_001), "words": words},
        ),
        "RESOURCE_EXHAUSTED": ("infer", "model.echo", {"ids": np.arange(200_000), "words": words}),
        "NOT_FOUND": ("infer", "other", {}),
        "No client": ("unload_model", "model"),
        "No client can load": ("load_model", "model"),
    }
    *errors, is_ready = server.triton("grpc", [*cases.values(), ("is_model_ready", "model")])
    for cause, error in zip(cases, errors, strict=True):
        assert tf.strings.regex_full_match(error, f"(?s).*{cause}.*"), error
    assert is_ready is True


def test_it_listens_on_loopback_alone(server):
    import psutil  # KServe brings it.

    sockets = psutil.Process(server.process.pid).connections("inet")
    addresses = [each.laddr.ip for each in sockets if each.status == "LISTEN"]
    assert len(addresses) == 2 and all(each.endswith("127.0.0.1") for each in addresses)


def test_faults_at_the_start_take_one_line(tmp_path):
    mxrec.export_model(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), tmp_path / "a")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for cause, *arguments in [
            ("holds no export", tmp_path),
            ("live=True", tmp_path / "a", "--follow", tmp_path),
            ("Cannot listen on", tmp_path / "a", "--port", port),
            ("another --grpc-port", tmp_path / "a", "--port", 0, "--grpc-port", port),
        ]:
            result = command("serve", *arguments)
            assert result.returncode == 1 and "Traceback" not in result.stderr
            assert cause in result.stderr.splitlines()[-1]
