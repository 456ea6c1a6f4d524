"""Exports a model, and serves it through both of TensorFlow's loaders."""

import tensorflow as tf

import mxrec

from . import batches


def write(way, model, drawn, path):
    specs = batches.input_specs(drawn)
    declared = drawn.form not in ("subclassed", "no_input")
    signature = None if declared else [specs]
    if way == "export":
        model.export(path, verbose=False, input_signature=signature)
    elif way == "export_model":
        mxrec.export_model(model, path, input_signature=signature)
    else:
        serve = tf.function(lambda ids: model(ids), input_signature=[specs], autograph=False)
        tf.saved_model.save(model if way == "saved_model" else _module(model), path, serve)


def _module(model):
    """A Session restores Keras's variables only if TensorFlow's own are listed beside them."""
    module = tf.Module()
    module.model, module.values = model, [variable.value for variable in model.variables]
    return module


def serve_eagerly(path, inputs):
    loaded = tf.saved_model.load(path)
    signature = loaded.signatures["serving_default"]
    (output,) = signature(**_by_name(inputs, signature.structured_input_signature[1])).values()
    return output.numpy()


def serve_in_session(path, inputs):
    """As TensorFlow Serving does."""
    inputs = tf.nest.map_structure(lambda tensor: tensor.numpy(), inputs)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
        signature = graph.signature_def["serving_default"]
        named = _by_name(inputs, signature.inputs)
        (output,) = signature.outputs.values()
        return session.run(output.name, {signature.inputs[n].name: named[n] for n in named})


def _by_name(inputs, names):
    return inputs if isinstance(inputs, dict) else dict.fromkeys(names, inputs)
