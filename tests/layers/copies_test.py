"""Every way in which Keras or TensorFlow copies a layer's state, on every form of table.

Each either carries the rows or is refused by the table's name. docs/keras.md has the same list.
"""

import contextlib
import copy
import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.callbacks import orbax_checkpoint

import mxrec
from tests import released
from tests.helpers import FIXTURES, assert_close, rows, run_python, sgd_layer, step
from tests.layers.forms import FORMS, IDS, OwnLayer, build, tables

SIGNATURE = [tf.TensorSpec([None], tf.int64, "ids")]
CARRY, REFUSE, EXPORTS = {}, {}, {}
QUICK_FORMS = "alone", "collection", "subclassed model", "on SSD"
ON_EVERY_FORM = pytest.mark.parametrize(
    "form",
    [pytest.param(form, marks=() if form in QUICK_FORMS else pytest.mark.slow) for form in FORMS],
)


def listed_in(ways):
    """A way takes a source, a target and a folder, and returns any copy but the target."""
    return lambda way: ways.setdefault(way.__name__, way)


def pairs(source, target):
    return zip(source.weights, target.weights, strict=True)


@listed_in(CARRY)
def set_weights(source, target, _):
    target.set_weights(source.get_weights())


@listed_in(CARRY)
def pickled_weights(source, target, _):
    target.set_weights(pickle.loads(pickle.dumps(source.get_weights())))


@listed_in(CARRY)
def copied_weights(source, target, _):
    target.set_weights([copy.copy(w.copy()) for w in copy.deepcopy(source.get_weights())])


@listed_in(CARRY)
def assign(source, target, _):
    for old, new in pairs(source, target):
        new.assign(old)


@listed_in(CARRY)
def assign_traced(source, target, _):
    tf.function(assign)(source, target, None)


@listed_in(CARRY)
def deep_copied_variables(source, target, _):
    copies = copy.deepcopy(source.weights)
    for table in tables(source):
        table.remove(IDS)
    for old, new in zip(copies, target.weights, strict=True):
        new.assign(old)


def _by_position(source, target, value_format):
    """Keras's paths hold the numbers of unnamed layers, so the source's are made the target's."""
    for number, pair in enumerate(pairs(source, target)):
        for variable in pair:
            variable._path = f"{number}/{variable.name}"
    target.set_state_tree(source.get_state_tree(value_format))


@listed_in(CARRY)
def state_tree(source, target, _):
    _by_position(source, target, "backend_tensor")


@listed_in(CARRY)
def state_tree_of_arrays(source, target, _):
    _by_position(source, target, "numpy_array")


@listed_in(CARRY)
def pickled_model(source, *_):
    return pickle.loads(pickle.dumps(source))


@listed_in(CARRY)
def deep_copied_model(source, *_):
    return copy.deepcopy(source)


@listed_in(CARRY)
def clone_model(source, *_):
    clone = keras.models.clone_model(source)
    clone(IDS)
    clone.set_weights(source.get_weights())
    return clone


@listed_in(CARRY)
def keras_file(source, _, folder):
    source.save(folder / "m.keras")
    return keras.saving.load_model(folder / "m.keras")


@listed_in(CARRY)
def keras_folder(source, _, folder):
    source.save(folder / "m", zipped=False)
    return keras.saving.load_model(folder / "m")


@listed_in(CARRY)
def weights_of_keras_file(source, target, folder):
    source.save(folder / "m.keras")
    target.load_weights(folder / "m.keras")


@listed_in(CARRY)
def weights_file(source, target, folder):
    source.save_weights(folder / "m.weights.h5")
    target.load_weights(folder / "m.weights.h5")


@listed_in(CARRY)
def sharded_weights_files(source, target, folder):
    source.save_weights(folder / "m.weights.json", max_shard_size=100 / 2**30)
    assert len(list(folder.glob("*.h5"))) > 1
    target.load_weights(folder / "m.weights.json")


@listed_in(CARRY)
def own_variables(source, target, _):
    for old, new in zip(source._flatten_layers(), target._flatten_layers(), strict=True):
        old.save_own_variables(store := {})
        new.load_own_variables(store)


@listed_in(CARRY)
def tf_checkpoint(source, target, folder):
    path = tf.train.Checkpoint(model=source).write(str(folder / "c"))
    tf.train.Checkpoint(model=target).read(path).assert_consumed()


@listed_in(CARRY)
def tf_checkpoint_of_variables(source, target, folder):
    path = tf.train.Checkpoint(weights=source.weights).write(str(folder / "c"))
    tf.train.Checkpoint(weights=target.weights).read(path).assert_consumed()


@listed_in(CARRY)
def tf_checkpoint_manager(source, target, folder):
    for model in (source, target):
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), folder / "c", 1)
        manager.save() if model is source else manager.restore_or_initialize()


@listed_in(CARRY)
def tf_checkpoint_in_the_background(source, target, folder):
    checkpoint = tf.train.Checkpoint(model=source)
    path = checkpoint.write(str(folder / "c"), tf.train.CheckpointOptions(enable_async=True))
    for table in tables(source):
        table.remove(IDS)
    checkpoint.sync()
    tf.train.Checkpoint(model=target).read(path).expect_partial()


@listed_in(CARRY)
def mxrec_checkpoint(source, target, folder):
    mxrec.save_checkpoint(source, folder / "c")
    mxrec.restore_checkpoint(target, folder / "c")


@listed_in(REFUSE)
def legacy_h5(source, _, folder):
    source.save(folder / "m.h5")


@listed_in(REFUSE)
def legacy_h5_callback(source, _, folder):
    saving = keras.callbacks.ModelCheckpoint(str(folder / "m.h5"))
    saving.set_model(source)
    saving.on_epoch_end(0, {})


@listed_in(REFUSE)
def orbax(source, *_):
    orbax_checkpoint._get_state_tree(source)


@listed_in(REFUSE)
def numpy_file(source, _, folder):
    np.savez(folder / "m.npz", *source.get_weights())


@listed_in(REFUSE)
def plain_arrays(source, target, _):
    target.set_weights([np.array(weights) for weights in source.get_weights()])


@listed_in(REFUSE)
def arrays_of_variables(source, target, _):
    target.set_weights([keras.ops.convert_to_numpy(variable) for variable in source.weights])


@listed_in(REFUSE)
def averaged_in_place(source, target, _):
    totals = source.get_weights()
    for total, more in zip(totals, source.get_weights(), strict=True):
        total += more
        total /= 2
    target.set_weights(totals)


@listed_in(REFUSE)
def tensors(source, target, _):
    for old, new in pairs(source, target):
        new.assign(tf.identity(old))


@listed_in(REFUSE)
def pickled_variables(source, *_):
    pickle.dumps(source.weights)


@listed_in(REFUSE)
def tf_variables(source, target, _):
    for old, new in pairs(source, target):
        new.value.assign(old.value)


@listed_in(REFUSE)
def raw_op(source, target, _):
    for old, new in pairs(source, target):
        tf.raw_ops.AssignVariableOp(resource=new.handle, value=old.value.numpy())


@listed_in(REFUSE)
def tf_checkpoint_of_tf_variables(source, target, folder):
    path = tf.train.Checkpoint(weights=[w.value for w in source.weights]).write(str(folder / "c"))
    tf.train.Checkpoint(weights=[w.value for w in target.weights]).read(path)


@listed_in(REFUSE)
def v1_saver(source, target, folder):
    def saver(model):
        return tf.compat.v1.train.Saver({str(i): w.value for i, w in enumerate(model.weights)})

    saver(target).restore(None, saver(source).save(None, str(folder / "c")))


@listed_in(REFUSE)
def stateless_call(source, target, _):
    target.stateless_call(source.trainable_variables, source.non_trainable_variables, IDS)


@listed_in(REFUSE)
def stateless_scope(source, target, _):
    with keras.StatelessScope():
        target.set_weights(source.get_weights())


@listed_in(EXPORTS)
def model_export(model, path):
    model.export(path, input_signature=SIGNATURE, verbose=False)


@listed_in(EXPORTS)
def export_archive(model, path):
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("call", lambda ids: model(ids), SIGNATURE)
    archive.write_out(str(path), verbose=False)


@listed_in(EXPORTS)
def saved_model(model, path):
    serve = tf.function(lambda ids: model(ids), input_signature=SIGNATURE)
    tf.saved_model.save(model, str(path), serve)


@listed_in(REFUSE)
def saved_model_of_variables(source, _, folder):
    module = tf.Module()
    module.weights = source.weights
    serve = tf.function(lambda ids: source(ids), input_signature=SIGNATURE)
    tf.saved_model.save(module, str(folder / "m"), serve)


@listed_in(EXPORTS)
def export_model(model, path):
    mxrec.export_model(model, path, input_signature=SIGNATURE)


@ON_EVERY_FORM
@pytest.mark.parametrize("way", CARRY)
def test_the_copy_has_the_rows_and_shares_none(tmp_path, way, form):
    source, target = build(form, tmp_path, 0), build(form, tmp_path, 1)
    expected = source(IDS)
    copied = CARRY[way](source, target, tmp_path) or target
    for table in tables(source):
        table.remove(IDS)
    assert_close(copied(IDS), expected, 0)


@ON_EVERY_FORM
@pytest.mark.parametrize("way", REFUSE)
def test_it_is_refused_by_the_next_lookup_and_no_row_changes(tmp_path, way, form):
    source, target = build(form, tmp_path, 0), build(form, tmp_path, 1)
    lookup = tf.function(target).get_concrete_function(IDS)
    before = [table.lookup(IDS) for table in tables(target)]
    names = "|".join(table._core.name for table in tables(target))
    errors = ValueError, TypeError, AssertionError, tf.errors.FailedPreconditionError
    with pytest.raises(
        errors, match=f"(?s)able '({names})'.*(set_weights|get_weights|outside|Internal Tensor)"
    ):
        REFUSE[way](source, target, tmp_path)
        lookup(tf.constant(IDS))
    for table, expected in zip(tables(target), before, strict=True):
        with contextlib.suppress(tf.errors.FailedPreconditionError):  # Each table reports once.
            table.size()
        assert_close(table.lookup(IDS), expected, 0)


@pytest.mark.slow
def test_every_export_serves_the_rows_in_a_new_process(tmp_path):
    expected = {}
    for form in FORMS:
        model = build(form, tmp_path, 0)
        for name, export in EXPORTS.items():
            export(model, tmp_path / "exports" / f"{name} {form}")
            expected[f"{name} {form}"] = model(IDS).numpy()
    code = """
        import pathlib, pickle, sys
        import tensorflow as tf
        import mxrec
        from tests.layers.forms import IDS
        v1, folder, served = tf.compat.v1, pathlib.Path(sys.argv[1]), {}
        for path in (folder / "exports").iterdir():
            loaded = tf.saved_model.load(str(path))
            (first,) = loaded.signatures["serving_default"](ids=tf.constant(IDS)).values()
            served[path.name] = [first.numpy()] * 2
            if path.name.startswith("saved_model "):
                continue  # A Session cannot load Keras's dense variables from these.
            with v1.Session(graph=tf.Graph()) as session:
                graph = v1.saved_model.load(session, ["serve"], str(path))
                signature = graph.signature_def["serving_default"]
                (ids,), (output,) = signature.inputs.values(), signature.outputs.values()
                served[path.name][1] = session.run(output.name, {ids.name: IDS})
        (folder / "served").write_bytes(pickle.dumps(served))
    """
    run_python(code, tmp_path)
    served = pickle.loads((tmp_path / "served").read_bytes())
    for name, values in expected.items():
        np.testing.assert_allclose(served[name], [values, values], 1e-5, 1e-6, err_msg=name)


def test_a_subclassed_model_is_not_exported_with_keras_guess_of_floats(tmp_path):
    with pytest.raises(TypeError, match="'alone' takes integer or string ids"):
        tf.saved_model.save(build("subclassed model", tmp_path, 0), str(tmp_path / "m"))


def test_an_export_that_is_loaded_without_its_rows_refuses_to_serve(tmp_path):
    holding(name="items").export(tmp_path, verbose=False)
    refusal = pytest.raises(tf.errors.FailedPreconditionError, match=r"'items'.*without its rows")
    skipping = tf.saved_model.LoadOptions(experimental_skip_checkpoint=True)
    loaded = tf.saved_model.load(str(tmp_path), options=skipping)
    loaded.variables[0].assign(tf.zeros(4096))
    with refusal:
        loaded.serve(IDS)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        loaded = tf.saved_model.load(str(tmp_path))
        output = loaded.serve(IDS)
        session.run(tf.compat.v1.global_variables_initializer())
        session.run(tf.compat.v1.tables_initializer())
        with refusal:
            session.run(output)


def test_an_export_as_a_layer_serves_and_refuses_to_train(tmp_path):
    model = build("collection", tmp_path, 0)
    model_export(model, tmp_path / "m")
    layer = keras.layers.TFSMLayer(str(tmp_path / "m"))
    assert_close(layer(IDS), model(IDS))
    step(layer, lambda: layer(IDS))
    with pytest.raises(tf.errors.FailedPreconditionError, match="loaded from a SavedModel"):
        layer(IDS)


@pytest.mark.slow
def test_nothing_is_logged_by_an_export_or_a_checkpoint(tmp_path):
    code = """
        import pathlib, sys
        from tests.layers import copies_test
        from tests.layers import forms
        folder = pathlib.Path(sys.argv[1])
        model = forms.build("collection", folder, 0)
        print("start", file=sys.stderr)
        copies_test.model_export(model, folder / "m")
        copies_test.tf_checkpoint(model, model, folder)
    """
    result = run_python(code, tmp_path, TF_CPP_MIN_LOG_LEVEL="2")
    assert result.stdout + result.stderr.partition("start\n")[2] == ""


def test_a_table_cannot_be_made_in_a_bare_graph():
    with tf.Graph().as_default(), pytest.raises(RuntimeError, match=r"'items'.*model.export"):
        mxrec.create_table(tf.int64, 1, "items", "zeros")


def test_a_stateless_call_with_the_models_own_variables_trains(tmp_path):
    layer = sgd_layer()
    values = [tf.convert_to_tensor(variable) for variable in layer.trainable_variables]
    with tf.GradientTape() as tape:
        tape.watch(values)
        output, _ = layer.stateless_call(values, [], tf.constant([3], tf.int64))
    keras.optimizers.SGD().apply(tape.gradient(output, values), layer.trainable_variables)
    assert rows(layer) == {3: [-1]}
    with pytest.raises(tf.errors.FailedPreconditionError, match="present rows"):
        layer.stateless_call(values, [], tf.constant([3], tf.int64))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: step(layer, lambda: layer([1])),
        lambda layer: layer.table.assign([1], [[1]]),
        lambda layer: layer.table.remove([1]),
        lambda layer: layer.set_weights(sgd_layer().get_weights()),
    ],
    ids=["step", "assign", "remove", "set_weights"],
)
def test_rolling_the_tf_variable_back_is_noticed(change):
    layer = sgd_layer()
    best = tf.identity(layer.weights[0])
    change(layer)
    layer.weights[0].value.assign(best)
    with pytest.raises(tf.errors.FailedPreconditionError, match="changed no row"):
        layer([1])


@pytest.mark.parametrize("way", [set_weights, weights_file, tf_checkpoint, mxrec_checkpoint])
def test_a_save_does_not_hide_a_lost_table(tmp_path, way):
    source, target = build("alone", tmp_path, 0), build("alone", tmp_path, 1)
    tf_variables(source, target, None)
    with pytest.raises(tf.errors.FailedPreconditionError, match="table 'alone'"):
        way(target, source, tmp_path)


def two_tables(order, names=True, collection=True):
    """The table of feature "user" has the row 1, and that of "item" the row 2."""
    layers = {f: sgd_layer(**{"name": f"{f}s"} if names else {}) for f in order}
    inputs = {feature: keras.Input((), dtype="int64", name=feature) for feature in order}
    if collection:
        outputs = mxrec.SparseEmbeddingCollection(layers)(inputs)
    else:
        outputs = [layer(inputs[feature]) for feature, layer in layers.items()]
    model = keras.Model(inputs, outputs)
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_variables)
    return model, layers


def reordered(**arguments):
    source, layers = two_tables(["user", "item"], **arguments)
    for row, layer in enumerate(layers.values(), 1):
        layer.table.assign([0], [[row]])
    return source, *two_tables(["item", "user"], **arguments)


@pytest.mark.parametrize(
    "arguments", [{}, {"names": False}, {"collection": False}], ids=["both", "features", "names"]
)
@pytest.mark.parametrize("way", [weights_file, weights_of_keras_file, sharded_weights_files])
def test_keras_files_refuse_tables_in_another_order(tmp_path, way, arguments):
    source, target, layers = reordered(**arguments)
    with pytest.raises(ValueError, match=r"by their order.*table '\w+'.* would get"):
        way(source, target, tmp_path)
    assert [rows(layer) for layer in layers.values()] == [{}, {}]


@pytest.mark.parametrize("names", [True, False])
def test_a_tf_checkpoint_matches_members_by_feature(tmp_path, names):
    source, target, layers = reordered(names=names)
    path = tf.train.Checkpoint(model=source).write(str(tmp_path / "c"))
    tf.train.Checkpoint(model=target).read(path)
    assert [rows(layers[feature]) for feature in ("user", "item")] == [{0: [1]}, {0: [2]}]


def test_a_tf_checkpoint_refuses_layers_in_another_order(tmp_path):
    source, target, _ = reordered(collection=False)
    with pytest.raises(ValueError, match=r"by their order.*table '\w+'.* would get"):
        tf_checkpoint(source, target, tmp_path)


def holding(**arguments):
    return keras.Sequential([keras.Input((), dtype="int64"), sgd_layer(**arguments)])


@pytest.mark.filterwarnings("error::UserWarning")
def test_names_that_keras_made_up_are_not_compared(tmp_path):
    source, target = (keras.Sequential([keras.Input((), dtype="int64"), OwnLayer(1)]) for _ in "ab")
    source.layers[0].table.assign([1], [[5]])
    weights_file(source, target, tmp_path)
    assert rows(target.layers[0]) == {1: [5]}


def test_a_tf_checkpoint_of_an_unsaved_table_does_not_pass_for_rows(tmp_path):
    target = holding(name="items")
    tf_checkpoint(holding(name="items", is_save=False), target, tmp_path)
    with pytest.raises(tf.errors.FailedPreconditionError, match="holds no rows for this table"):
        target(IDS)


def test_a_tf_checkpoint_waits_for_a_table_that_is_made_while_tracing(tmp_path):
    class Lazy(keras.Model):
        def build(self, _):
            self.embedding = sgd_layer()

        def call(self, ids):
            return self.embedding(ids)

    source, target = Lazy(), Lazy()
    source(IDS)
    source.embedding.table.assign([99], [[5]])
    path = tf.train.Checkpoint(model=source).write(str(tmp_path / "c"))
    tf.train.Checkpoint(model=target).read(path)
    assert_close(target.predict(IDS, verbose=0), source(IDS))


def test_the_weights_that_a_subclass_adds_are_saved(tmp_path):
    class Scaled(mxrec.SparseEmbedding):
        def __init__(self, scale):
            super().__init__(1)
            self.scale = self.add_weight((), keras.initializers.Constant(scale))

    source, target = (keras.Sequential([keras.Input((), dtype="int64"), Scaled(s)]) for s in (3, 0))
    weights_file(source, target, tmp_path)
    assert float(target.layers[0].scale) == 3
    del source.layers[0].scale
    with pytest.raises(ValueError, match="The file has no"):
        weights_file(source, target, tmp_path)


@pytest.mark.parametrize("way", [weights_file, tf_checkpoint, mxrec_checkpoint])
def test_a_renamed_table_is_refused(tmp_path, way):
    source, target = holding(name="old"), holding(name="new")
    source.layers[0].table.assign([1], [[5]])
    with pytest.raises(ValueError, match=r"'new'.*'old'"):
        way(source, target, tmp_path)
    assert rows(target.layers[0]) == {}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("way", [weights_file, tf_checkpoint, mxrec_checkpoint])
def test_a_file_sets_a_rate_only_where_it_restores_the_models_optimizer(tmp_path, way, compiled):
    source, target = (holding(optimizer=keras.optimizers.SGD(rate)) for rate in (0.5, 0.001))
    for model in (source, target)[: 1 + compiled]:
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_variables)
    if way is tf_checkpoint:
        tf.train.Checkpoint(source).write(str(tmp_path / "c"))
        tf.train.Checkpoint(target).read(str(tmp_path / "c")).expect_partial()
    else:
        way(source, target, tmp_path)
    assert_close(target.layers[0].table.optimizer.learning_rate, 0.5 if compiled else 0.001)


def test_a_layer_of_one_export_refuses_the_weights_of_another(tmp_path):
    layers = []
    for row in (1, 2):
        (model := holding(name="items")).layers[0].table.assign([1], [[row]])
        model_export(model, tmp_path / str(row))
        layers.append(keras.layers.TFSMLayer(str(tmp_path / str(row))))
    layers[0].set_weights(layers[0].get_weights())
    with pytest.raises(ValueError, match="cannot take those of another export"):
        layers[0].set_weights(layers[1].get_weights())
    assert layers[0](np.ones(1, np.int64)) == 1


def test_a_table_that_is_not_saved_passes_through_plain_arrays(tmp_path):
    model = holding(is_save=False)
    model.save(tmp_path / "m.h5")
    model.load_weights(tmp_path / "m.h5")
    model.set_weights([np.array(weights) for weights in model.get_weights()])
    assert rows(model.layers[0]) == {}


@pytest.mark.parametrize("name", ["regularizer", "constraint"])
def test_an_anchor_takes_no_regularizer_or_constraint(name):
    with pytest.raises(ValueError, match=f"{name} on the anchor of table 'items'"):
        setattr(sgd_layer(name="items").weights[0], name, lambda value: value)


def test_files_of_the_first_release_that_hold_no_rows_say_so():
    folder = FIXTURES / "release_0_1"
    with pytest.raises(ValueError, match="anchor of table 'sparse_embedding"):
        keras.saving.load_model(folder / "masked.h5", compile=False)

    model = released.collection_model(9)
    model.optimizer.build(model.trainable_variables)
    tf.train.Checkpoint(model=model).read(str(folder / "collection")).expect_partial()
    with pytest.raises(tf.errors.FailedPreconditionError, match="holds no rows for this table"):
        released.reads(model)
    # Rows from elsewhere complete it.
    mxrec.restore_checkpoint(model, folder / "deltas", tables=["users", "items"])
    assert np.any(released.reads(model))


def test_a_tf_checkpoint_of_the_first_release_opens():
    folder, model = FIXTURES / "release_0_1", released.masked_model(9)
    model.optimizer.build(model.trainable_variables)
    tf.train.Checkpoint(model=model).read(str(folder / "masked")).expect_partial()
    assert_close(
        released.reads(model), json.loads((folder / "expected.json").read_text())["masked"]
    )


def test_a_tf_checkpoint_restores_around_a_container_that_it_could_not_save(tmp_path):
    saved, restored = tf.Module(), tf.Module()
    saved.value, restored.value = tf.Variable(3.0), tf.Variable(0.0)
    restored.heads = {1: tf.Variable(1.0)}
    path = tf.train.Checkpoint(module=saved).write(str(tmp_path / "c"))
    tf.train.Checkpoint(module=restored).read(path).expect_partial()
    assert restored.value == 3
