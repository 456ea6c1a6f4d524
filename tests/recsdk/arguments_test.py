"""What becomes of each argument of RecSDK's calls, and that the guide's table says so."""

import inspect
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec._base import runtime
from mxrec._recsdk import recsdk_arguments
from tests.helpers import ROOT, assert_close, eager_and_traced, rows, step, whole_state

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ACCEPTED = {
    "init": {
        **dict.fromkeys(["max_steps", "train_steps", "eval_steps", "save_steps"], 1),
        **dict.fromkeys(["if_load", "bind_cpu", "use_lccl", "use_shm_swap", "use_hot"], True),
        **dict.fromkeys(["save_checkpoint_due_time", "save_delta_checkpoints_secs"], 1),
        **{"train_interval": -1, "prefetch_batch_number": 5, "use_mpi": False},
    },
    "create_table": {"shard_num": 8, "fusion_optimizer_var": False, "hashtable_threshold": 9},
    "sparse_lookup": {
        **{"modify_graph": True, "dim": None, "multi_lookup": True, "lookup_ids": [9]},
        "feature_spec_name_ids_dict": {"item": [9]},
    },
    "FeatureSpec": {"batch_size": 4096},
}
# A value that is refused, part of the way out, and a value that is harmless.
REFUSED = {
    ("init", "is_incremental_checkpoint"): (True, "delta=True", False),
    ("init", "restore_model_version"): (0, "restore_checkpoint", None),
    ("init", "recent_key_count_threshold"): (2, "access_threshold", 0),
    ("init", "rank_id"): (1, "mpirun", 0),
    ("init", "rank_size"): (8, "mpirun", 1),
    ("create_table", "enable_merge"): (True, "SparseEmbeddingCollection", False),
    ("create_table", "value_dtype"): (tf.float16, "row_dtype", tf.float32),
    ("create_table", "optimizer_list"): (["lazy_adam"], "optimizer=keras", None),
    ("create_table", "mode"): ("ASC", "Leave it out", None),
    ("create_table", "apply_gradients_strategy"): (
        "direct_apply",
        "Leave it out",
        "sum_same_id_gradients_and_apply",
    ),
}
OWN = {"timeout", "max_pending_bytes", "wire_dtype", "layer_arguments", "recsdk_keywords"}


def create(*arguments, **keywords):
    """Rows start at one, and a step subtracts the gradient."""
    optimizer = keras.optimizers.SGD(1.0)
    return mxrec.create_table(tf.int64, 1, "t", "ones", *arguments, optimizer=optimizer, **keywords)


def trained(init=(), create_table=(), FeatureSpec=(), sparse_lookup=()):
    """The rows after three steps of a program that makes all four calls with these keywords."""
    mxrec.init(**dict(init))
    layer, spec = create(**dict(create_table)), mxrec.FeatureSpec("item", **dict(FeatureSpec))
    keywords = {"batch": {"item": [1, 1, 2]}, **dict(sparse_lookup)}
    for _ in range(3):
        step(layer, lambda: mxrec.sparse_lookup(layer, spec, **keywords))
    return rows(layer)


def pending(layer):
    return {key: count for key, count, _ in whole_state(layer)["pending"]}


def test_accepted_arguments_change_no_result():
    assert trained(**ACCEPTED) == {1: [-5], 2: [-2]}


def test_the_harmless_value_of_a_refused_argument_is_accepted():
    keywords = {"init": {}, "create_table": {}}
    for (call, name), (_, _, harmless) in REFUSED.items():
        keywords[call][name] = harmless
    assert trained(**keywords) == {1: [-5], 2: [-2]}


@pytest.mark.parametrize(("call", "name"), REFUSED)
def test_a_refusal_names_the_argument_its_value_and_the_way_out(call, name):
    value, way_out, _ = REFUSED[call, name]
    with pytest.raises(ValueError, match=f"{re.escape(f'{name}={value!r}')}.*{way_out}"):
        trained(**{call: {name: value}})
    assert runtime.current.initialized == (call != "init")


@pytest.mark.parametrize(
    ("call", "keywords", "error", "message"),
    [
        ("init", {"train_steps": "9"}, TypeError, "train_steps='9'"),
        ("init", {"eval_steps": -2}, ValueError, "eval_steps=-2"),
        ("init", {"if_load": "saves"}, TypeError, "if_load='saves'"),
        ("init", {"use_dynamics": False}, TypeError, "Did you mean `use_dynamic`"),
        ("init", {"colour": 1}, TypeError, "colour=1. Leave it out"),
        ("create_table", {"shard_num": 0}, ValueError, "shard_num=0"),
        ("create_table", {"all2all_gradients_op": "max"}, ValueError, "sum_gradients.*'max'"),
        ("create_table", {"colour": 1}, ValueError, "colour"),
        ("FeatureSpec", {"batch_size": 0}, ValueError, "batch_size=0"),
        ("FeatureSpec", {"access_threshold": -2}, ValueError, "access_threshold=-2"),
        ("FeatureSpec", {"faae_coefficient": 0}, ValueError, "faae_coefficient=0"),
        ("sparse_lookup", {"is_training": False}, TypeError, "Did you mean `is_train`"),
        ("sparse_lookup", {"modify_graph": "yes"}, TypeError, "modify_graph='yes'"),
        ("sparse_lookup", {"access_and_evict_config": 5}, TypeError, "evict_config=5"),
        ("sparse_lookup", {"access_and_evict_config": {"access": 5}}, ValueError, "'access': 5"),
    ],
)
def test_a_bad_value_or_an_unknown_keyword_is_named(call, keywords, error, message):
    with pytest.raises(error, match=message):
        trained(**{call: keywords})


def test_the_guide_gives_every_argument_its_verdict():
    expected = {}
    for call, rules in recsdk_arguments.RULES.items():
        parameters = set(inspect.signature(getattr(mxrec, call)).parameters) - OWN
        expected |= {(call, name): "Honoured" for name in parameters - set(rules)}
        expected |= {(call, name): "Accepted" for name in ACCEPTED[call]}
        assert set(rules) == {*ACCEPTED[call], *(name for of, name in REFUSED if of == call)}
    page = (ROOT / "docs" / "from-recsdk.md").read_text()
    lines = re.findall(r"^\| `(\w+)` \| (.*?) \| (Honoured|Accepted|Refused) \|", page, re.M)
    listed = {
        (call, name): verdict
        for call, names, verdict in lines
        for name in re.findall(r"`(\w+)`", names)
    }
    assert listed == expected | dict.fromkeys(REFUSED, "Refused")


def test_create_table_takes_all_twenty_in_recsdks_order():
    mxrec.init(use_dynamic=False)
    sizes, padding = (9, 0, 0, ("unused",)), ([2], True, 3)
    layer = create(
        *sizes, True, False, 4.0, "sum_gradients", False, *padding, tf.float32, 1, True, 0
    )
    step(layer, lambda: mxrec.sparse_lookup(layer, [1, 1, 2]))
    assert_close(mxrec.sparse_lookup(layer, [1, 2]), [[2], [4]])
    assert layer.get_config()["all2all_gradients_op"] == "sum_gradients"


@pytest.mark.parametrize("path", [{}, {"ssd_data_path": []}])
def test_ssd_files_lie_in_the_working_directory_by_default(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer = create(host_vocabulary_size=2, ssd_vocabulary_size=99, **path)
    layer.table.assign(range(50), np.arange(50.0)[:, None])
    assert layer.table.stats()["disk_keys"] >= 48
    assert layer.get_config()["ssd_data_path"] == ["."]
    assert_close(layer.table.lookup(range(50)), np.arange(50)[:, None], 0)


@pytest.mark.parametrize(
    ("rest", "keywords", "expected"),
    [
        ((True, None), {}, {1: [-1], 2: [0]}),
        ((False,), {"batch": {}}, {1: [-1], 2: [0]}),
        ((True, None, {"access_threshold": 2}), {}, {1: [-1]}),
        ((None, None, {"access_threshold": 2}, True), {}, {1: [-1]}),
        ((True, None, None, False), {}, {}),
    ],
)
def test_a_lookup_is_read_in_recsdks_order(rest, keywords, expected):
    layer = create()
    step(
        layer,
        lambda: (
            mxrec.sparse_lookup(layer, [1, 1, 2], 8, True, "l", *rest, **keywords) + layer([-1])
        ),
    )
    assert rows(layer) == expected


@eager_and_traced
def test_the_batch_and_the_default_arrive_by_position(run):
    layer, spec, batch = create(), mxrec.FeatureSpec("a"), {"a": tf.constant([1])}
    look_up = run(lambda *rest: mxrec.sparse_lookup(layer, spec, 8, False, "l", *rest))
    assert_close(look_up(False, batch, None, True, 7.0), [[7]])


@pytest.mark.parametrize("rest", [({"a": [1]},), (None, True, 7.0), (None, False)])
def test_a_call_in_the_order_of_release_0_2_is_refused(rest):
    with pytest.raises(TypeError, match=r"`(modify_graph|batch)` must be"):
        mxrec.sparse_lookup(create(), [1], 8, True, "l", *rest)


def test_a_lookup_without_is_train_follows_keras(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.items = mxrec.create_table(tf.int64, 1, "items", "ones")

        def call(self, ids):
            return mxrec.sparse_lookup(self.items, ids)

    model, ids = Model(), np.array([7])
    assert model(ids, training=True) == 1
    mxrec.export_model(model, tmp_path, input_signature=[tf.TensorSpec([None], tf.int64)])
    assert model.predict(ids, verbose=0) == tf.saved_model.load(str(tmp_path)).serve(ids) == 0


def counts_under(spec):
    layer = create()
    step(layer, lambda: mxrec.sparse_lookup(layer, spec, batch={"f": [1]}))
    return pending(layer)


@pytest.mark.parametrize(
    ("rest", "keywords", "count"),
    [
        ((4096, 3), {}, 3),
        ((4096,), {"faae_coefficient": 3}, 3),
        ((100,), {}, 1),
        ((None,), {}, 1),
    ],
)
def test_a_spec_is_read_in_recsdks_order(rest, keywords, count):
    spec = mxrec.FeatureSpec("f", "t", None, 5, None, None, *rest, **keywords)
    assert counts_under(spec) == {1: count}


@pytest.mark.parametrize("off", [None, -1])
def test_thresholds_that_are_off_admit_every_key_and_evict_none(off):
    thresholds = {"access_threshold": off, "eviction_threshold": off, "faae_coefficient": 4}
    keywords = {"FeatureSpec": thresholds, "sparse_lookup": {"access_and_evict_config": thresholds}}
    assert trained(**keywords) == {1: [-5], 2: [-2]}


def test_a_coefficient_alone_must_be_the_one_of_the_tables_threshold():
    layer = create(access_threshold=9, faae_coefficient=4)
    config = {"faae_coefficient": 4}
    step(layer, lambda: mxrec.sparse_lookup(layer, [1], access_and_evict_config=config))
    assert pending(layer) == {1: 4}
    with pytest.raises(ValueError, match=r"'faae_coefficient': 3}, but table 't' already has"):
        mxrec.sparse_lookup(layer, [1], access_and_evict_config={"faae_coefficient": 3})


@eager_and_traced
def test_a_config_admits_and_evicts_as_counting_by_hand_does(run):
    """With one timestamp for the batch, as RecSDK has."""
    layer, optimizer = create(), keras.optimizers.SGD()
    config = {"access_threshold": 5, "eviction_threshold": 20, "faae_coefficient": 2}
    mxrec.FeatureSpec("time", is_timestamp=True)

    def look_up(batch):
        return mxrec.sparse_lookup(
            layer, batch["ids"], batch=batch, modify_graph=True, access_and_evict_config=config
        )

    train = run(lambda batch: step(layer, lambda: look_up(batch), optimizer))
    counts, seen, expected, evicted = {}, {}, {}, 0
    for now, ids in enumerate(np.random.default_rng(0).integers(0, 12, (8, 4, 2)), 100):
        train({"ids": tf.constant(ids), "time": tf.constant(10 * now)})
        for key, times in zip(*np.unique(ids, return_counts=True), strict=True):
            counts[key], seen[key] = counts.get(key, 0) + 2 * times, 10 * now
            if counts[key] >= 5:
                expected[key] = [expected.get(key, [1])[0] - times]
        for key in [key for key in counts if 10 * now - seen[key] >= 20]:
            del counts[key]
            expected.pop(key, None)
        evicted += layer.table.evict()
        assert rows(layer) == expected
    assert evicted > 0 and expected


@pytest.mark.parametrize("kind", [lambda ids: ids, lambda ids: ids.to_sparse()])
def test_one_timestamp_serves_ragged_and_sparse_ids(kind):
    layer, ids = create(eviction_threshold=5), kind(tf.ragged.constant([[1], [], [2, 3]]))
    mxrec.FeatureSpec("time", is_timestamp=True)
    step(layer, lambda: mxrec.sparse_lookup(layer, ids, batch={"time": [70]}))
    assert whole_state(layer)["last_seen"].tolist() == [70] * 3


@pytest.mark.parametrize(("times", "expected"), [([70], [70, 70]), ([60, 70], [60, 70])])
def test_timestamps_may_be_counted_only_when_the_graph_runs(times, expected):
    layer = create(eviction_threshold=50)
    mxrec.FeatureSpec("time", is_timestamp=True)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
    def look_up(times):
        return mxrec.sparse_lookup(layer, [1, 2], batch={"time": times})

    step(layer, lambda: look_up(times))
    assert whole_state(layer)["last_seen"].tolist() == expected


def test_a_config_that_evicts_is_refused_if_it_has_no_timestamps():
    layer, config = create(), {"access_threshold": 1, "eviction_threshold": 180}
    mxrec.sparse_lookup(layer, [1], is_train=False, access_and_evict_config=config)
    with pytest.raises(ValueError, match=r"=180, which is in seconds.*is_timestamp"):
        mxrec.sparse_lookup(layer, [1], is_train=True, access_and_evict_config=config)
    spec = mxrec.FeatureSpec("f", eviction_threshold=60)
    with pytest.raises(ValueError, match="FeatureSpec 'f' has eviction_threshold=60"):
        step(layer := create(), lambda: mxrec.sparse_lookup(layer, spec, batch={"f": [1]}))


def test_a_refused_lookup_leaves_the_thresholds_as_they_were():
    layer, config = create(), {"access_threshold": 5}
    spec = mxrec.FeatureSpec("a", access_threshold=2)
    with pytest.raises(ValueError, match="same thresholds"):
        mxrec.sparse_lookup(layer, spec, batch={"a": [1]}, access_and_evict_config=config)
    with pytest.raises(TypeError, match="float32"):
        mxrec.sparse_lookup(layer, [1.5], access_and_evict_config=config)
    assert layer.get_config()["access_threshold"] is None


@pytest.mark.parametrize("default", [tf.constant([7.0]), tf.constant([[7.0]]), [[7]]])
def test_a_key_that_awaits_admission_reads_the_serving_default(default):
    keywords = {
        "access_and_evict_config": {"access_threshold": 2},
        "serving_default_value": default,
    }
    layer = create()
    step(layer, lambda: mxrec.sparse_lookup(layer, [1, 1, 2], **keywords))
    assert_close(mxrec.sparse_lookup(layer, [1, 2, -1], **keywords), [[-1], [7], [0]])


def test_a_keras_file_keeps_what_the_calls_set(tmp_path):
    initializer = tf.compat.v1.random_uniform_initializer(1, 2)
    layer = mxrec.create_table(
        tf.int64, 3, "t", initializer, init_param=-2, all2all_gradients_op="sum_gradients"
    )
    ids = keras.Input((), dtype="int64")
    output = mxrec.sparse_lookup(layer, ids, access_and_evict_config={"access_threshold": 1})
    keras.Model(ids, output).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").get_layer("t")
    assert loaded.get_config() == layer.get_config()
    assert loaded.get_config()["access_threshold"] == 1
    for each in layer, loaded:
        step(each, lambda each=each: 0 * each([5]))
    assert rows(loaded) == rows(layer)
    assert all(-4 <= value <= -2 for value in rows(loaded)[5])
