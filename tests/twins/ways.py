"""The ways in which a model's state is copied, or saved and loaded."""

import copy
import pickle

import keras
import numpy as np
import tensorflow as tf

import mxrec


def duplicate(way, model, folder):
    """For the ways that make the new model themselves."""
    if way == "pickle":
        return pickle.loads(pickle.dumps(model))
    if way == "deepcopy":
        return copy.deepcopy(model)
    path = folder / {"keras": "model.keras", "legacy_h5": "model.h5"}[way]
    model.save(path)
    return keras.saving.load_model(path, compile=way == "keras")


def save(way, model, folder):
    """Returns a function that loads what was saved into a built model."""
    if way == "weights_h5":
        model.save_weights(folder / "model.weights.h5")
        return lambda target: target.load_weights(folder / "model.weights.h5")
    if way == "tf_checkpoint":
        path = tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
        return lambda target: tf.train.Checkpoint(model=target).read(path).expect_partial()
    if way == "checkpoint":
        mxrec.save_checkpoint(model, folder / "checkpoints", delta=True, max_to_keep=1)
        return lambda target: mxrec.restore_checkpoint(target, folder / "checkpoints")
    if way in ("assign", "assign_array"):
        values = [np.array(v) if way == "assign_array" else v for v in model.variables]
        return lambda target: _assign(target.variables, values)
    if way in ("state_tree", "numpy_state_tree"):
        tree = model.get_state_tree("backend_tensor" if way == "state_tree" else "numpy_array")
        weights = {part: tree[part] for part in ("trainable_variables", "non_trainable_variables")}
        return lambda target: target.set_state_tree(weights)
    weights = model.get_weights()
    if way == "pickled_weights":
        weights = pickle.loads(pickle.dumps(weights))
    elif way == "computed_weights":
        weights = [(each + each) / 2 for each in weights]
    return lambda target: target.set_weights(weights)


def save_larger(model, folder):
    """Like `save`, for a functional model to which a table and a layer are added."""
    table, head = (
        mxrec.SparseEmbedding(1, name="extra"),
        keras.layers.Dense(1, kernel_initializer="ones", name="extra_head"),
    )
    larger = keras.Model(model.input, [model.outputs[0], head(table(model.inputs[0]))])
    larger.optimizer = model.optimizer
    mxrec.save_checkpoint(larger, folder / "larger")
    return lambda target: mxrec.restore_checkpoint(target, folder / "larger", skip_mismatch=True)


def _assign(variables, values):
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
