"""Tables in a Session, which is how servers run a SavedModel."""

import json
import os

import keras
import pytest
import tensorflow as tf

from tests import released
from tests.helpers import FIXTURES, assert_close, on_disk, run_python, sgd_layer

RELEASE = FIXTURES / "release_0_1"
v1 = tf.compat.v1


def export(path, row, **arguments):
    """A model that reads `row` for key 7."""
    layer = sgd_layer(name="items", **arguments)
    layer.table.assign([7], [[row]])
    ids = keras.Input((), dtype="int64", name="ids")
    keras.Model(ids, layer(ids)).export(path, verbose=False)
    return str(path)


def load(session, path, **arguments):
    """Returns a function that reads key 7."""
    graph = v1.saved_model.load(session, ["serve"], path, **arguments)
    signature = graph.signature_def["serving_default"]
    scope = arguments.get("import_scope", "")
    ids, output = (
        os.path.join(scope, next(iter(tensors.values())).name)
        for tensors in (signature.inputs, signature.outputs)
    )
    return lambda: session.run(output, {ids: [7]}).item()


@pytest.mark.slow
def test_a_fresh_server_reads_the_rows_of_new_and_released_exports(tmp_path):
    code = """
        import json, sys, tensorflow as tf, mxrec
        answers = []
        for path, inputs in json.loads(sys.argv[1]).items():
            with tf.compat.v1.Session(graph=tf.Graph()) as session:
                graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
                signature = graph.signature_def["serving_default"]
                feed = {tensor.name: inputs[name] for name, tensor in signature.inputs.items()}
                [output] = signature.outputs.values()
                answers.append(session.run(output.name, feed).tolist())
        print(json.dumps(answers))
    """
    requests, expected = {export(tmp_path / "new", 5): {"ids": [7]}}, [[[5]]]
    for name in ("collection", "masked"):
        inputs, _ = released.batch(getattr(released, f"{name}_model")(9), 0)
        requests[str(RELEASE / f"{name}_export")] = {n: ids.tolist() for n, ids in inputs.items()}
        expected.append(json.loads((RELEASE / "expected.json").read_text())[name])
    answers = json.loads(run_python(code, json.dumps(requests)).stdout)
    for answer, right in zip(answers, expected, strict=True):
        assert_close(answer, right)


def test_sessions_share_no_table(tmp_path):
    paths = [export(tmp_path / str(row), row) for row in (5, 6)]
    with v1.Session(graph=tf.Graph()) as first:
        read_first = load(first, paths[0])
        with v1.Session(graph=tf.Graph()) as second:
            read_second = load(second, paths[1])
            assert (read_first(), read_second()) == (5, 6)
        assert read_first() == 5


def test_two_loads_into_one_session_share_no_table(tmp_path):
    paths = {f"row{row}": export(tmp_path / str(row), row) for row in (5, 6)}
    with v1.Session(graph=tf.Graph()) as session:
        reads = [load(session, path, import_scope=scope) for scope, path in paths.items()]
        assert [read() for read in reads] == [5, 6]


def test_a_table_is_freed_with_its_session(tmp_path):
    path = export(tmp_path / "model", 5, **on_disk(tmp_path / "scratch", 10))

    def open_files():
        links = (entry.path for entry in os.scandir("/proc/self/fd"))
        return {link for link in links if "scratch" in os.path.realpath(link)}

    before = open_files()
    with v1.Session(graph=tf.Graph()) as session:
        assert load(session, path)() == 5
        opened = open_files() - before
    del session
    assert opened
    assert not opened & open_files()


def test_eager_loads_share_no_table(tmp_path):
    loads = [tf.saved_model.load(export(tmp_path / str(row), row)) for row in (5, 6)]
    assert [loaded.serve(tf.constant([7], tf.int64)).numpy().item() for loaded in loads] == [5, 6]


def test_a_loaded_model_that_is_saved_again_is_served(tmp_path):
    loaded = tf.saved_model.load(export(tmp_path / "first", 5))
    tf.saved_model.save(loaded, str(tmp_path / "second"), loaded.signatures)
    with v1.Session(graph=tf.Graph()) as session:
        assert load(session, str(tmp_path / "second"))() == 5
