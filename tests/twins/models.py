"""Builds a drawn model, around tables or around the twin's matrices."""

import dataclasses
import types

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import mxrec

from . import batches, dense, programs, rules

_serializable = keras.saving.register_keras_serializable("twins")


@dataclasses.dataclass(frozen=True)
class Variant:
    """What may differ between two builds of one drawn model. No order changes what it computes."""

    twin: bool
    ssd_folder: str
    seed: int = 0
    reverse_features: bool = False
    reverse_heads: bool = False


@_serializable
class SubclassedEmbedding(mxrec.SparseEmbedding):
    def call(self, ids, training=None):
        return super().call(ids, training=training)


@_serializable
class Join(layers.Layer):
    """Concatenates in the drawn order, whichever order the layers before it were called in."""

    def __init__(self, reverse, **arguments):
        super().__init__(**arguments)
        self.reverse = reverse

    def call(self, parts):
        return keras.ops.concatenate(_ordered(parts, self.reverse), -1)

    def get_config(self):
        return {**super().get_config(), "reverse": self.reverse}


@_serializable
class Bags(layers.Layer):
    """Gives the ids and a weight for each, which depends on its place."""

    def __init__(self, ragged, padded, **arguments):
        super().__init__(**arguments)
        self.ragged, self.padded = ragged, padded

    def call(self, ids):
        bags = ids, tf.broadcast_to([1.0, 0.5, 2.0], tf.shape(ids))
        if not self.ragged:
            return bags
        kept = ids != programs.PADDING if self.padded else tf.ones_like(bags[1], tf.bool)
        return tuple(tf.ragged.boolean_mask(each, kept) for each in bags)

    def compute_output_spec(self, ids):
        shape = (None, None) if self.ragged else ids.shape
        return tuple(
            keras.KerasTensor(shape, dtype, ragged=self.ragged) for dtype in (ids.dtype, "float32")
        )

    def get_config(self):
        return {**super().get_config(), "ragged": self.ragged, "padded": self.padded}


@_serializable
class Subclassed(keras.Model):
    def __init__(self, drawn, variant, shared=None, **arguments):
        super().__init__(**arguments)
        self.drawn, self.variant = drawn, variant
        _add_layers(self, shared)
        # tf.train.Checkpoint misses a layer that only a list holds, dense or not.
        for number, layer in enumerate([*getattr(self, "embeddings", ()), *self.heads]):
            setattr(self, f"part_{number}", layer)

    def call(self, inputs):
        return _forward(self, inputs)

    def get_config(self):
        drawn, variant = dataclasses.asdict(self.drawn), dataclasses.asdict(self.variant)
        trainable = [layer.trainable for layer in embeddings_of(self)]
        return {"name": self.name, "drawn": drawn, "variant": variant, "trains": trainable}

    @classmethod
    def from_config(cls, config):
        drawn, variant = programs.model_from_dict(config["drawn"]), Variant(**config["variant"])
        model = cls(drawn, variant, name=config["name"])
        for layer, trainable in zip(embeddings_of(model), config["trains"], strict=True):
            layer.trainable = trainable
        return model


def build(drawn, variant, shared=None):
    """`shared` is an optimizer for all tables. A model with no inputs is left unbuilt."""
    dtype = batches.key_dtype(drawn)

    def inputs():
        lengths = batches.input_lengths(drawn).items()
        return {name: keras.Input((n,), dtype=dtype, name=name) for name, n in lengths}

    if drawn.is_sequential:
        table = drawn.tables[0]
        # Keras would cast the twin's ids to float32, in which big keys are equal.
        first = [inputs()["a"]] if drawn.form == "sequential" or variant.twin else []
        embedding, head = _embedding(drawn, table, variant, shared), _head("top", variant)
        return keras.Sequential([*first, embedding, _pooling(table), head], name="network")
    if "subclassed" in drawn.form:
        network = Subclassed(drawn, variant, shared, name="network")
    else:
        parts, ids = types.SimpleNamespace(drawn=drawn, variant=variant), inputs()
        _add_layers(parts, shared)
        network = keras.Model(ids, _forward(parts, ids), name="network")
    if "nested" not in drawn.form:
        return network
    ids = inputs()
    return keras.Model(ids, _head("outer_top", variant)(network(ids)), name="outer")


def embeddings_of(model):
    """Its tables or matrices, in the drawn order."""

    def walk(layer):
        if isinstance(layer, mxrec.SparseEmbeddingCollection):
            yield from layer.features.values()
        elif isinstance(layer, mxrec.SparseEmbedding | dense.Matrix):
            yield layer
        for inner in getattr(layer, "layers", ()):
            yield from walk(inner)

    def default(layer):
        if isinstance(layer, dense.Matrix):
            return layer.table.default
        return np.ravel(layer.get_config()["default_value"])[0]

    return sorted(set(walk(model)), key=default)


def heads_of(model):
    """Its Dense layers by name."""
    heads = {model.name: model} if isinstance(model, layers.Dense) else {}
    for inner in getattr(model, "layers", ()):
        heads |= heads_of(inner)
    return heads


def _ordered(items, reverse):
    return list(items)[:: -1 if reverse else 1]


def _embedding(drawn, table, variant, shared):
    name = table.name if drawn.named else None
    if variant.twin:
        return dense.Matrix(
            dataclasses.asdict(table), batches.all_keys(drawn), drawn.dim, name=name
        )
    ssd = {
        "host_vocabulary_size": 2,
        "ssd_vocabulary_size": 64,
        "ssd_data_path": variant.ssd_folder,
    }
    rate = mxrec.optimizers.ModelLearningRate(rules.RATE_SCALE) if table.follows_rate else None
    clipping = {table.clipping: rules.CLIP_LIMIT} if table.clipping else {}
    return (SubclassedEmbedding if table.subclassed else mxrec.SparseEmbedding)(
        drawn.dim,
        combiner=(None if table.combiner else "sum") if table.pooled_by_call else table.combiner,
        optimizer=None
        if table.follows
        else shared or rules.make(table.rule, rate=rate, **clipping),
        embeddings_regularizer=rules.PENALTY if table.penalty else None,
        embeddings_constraint=rules.CONSTRAINTS[table.constraint],
        embeddings_initializer=keras.initializers.Constant(table.initial),
        default_value=table.default,
        padding_idx=programs.PADDING if table.padding and not table.mask_zero else None,
        mask_zero=table.mask_zero,
        keep_strings=table.keep_strings,
        name=name,
        dtype="mixed_float16" if table.half else None,
        **(ssd if table.ssd else {}),
    )


def _pooling(table):
    masked = table.padding and table.combiner is None
    return layers.GlobalAveragePooling1D() if masked else layers.Flatten()


def _head(name, variant, activation=None):
    seed = variant.seed * 1000 + sum(name.encode())
    kernel = keras.initializers.RandomUniform(-0.8, 0.8, seed=seed)
    return layers.Dense(1, activation, kernel_initializer=kernel, name=name)


def _features(parts):
    return _ordered(parts.drawn.features, parts.variant.reverse_features)


def _add_layers(parts, shared):
    drawn, variant, features = parts.drawn, parts.variant, _features(parts)
    embeddings = [_embedding(drawn, table, variant, shared) for table in drawn.tables]
    if drawn.collection and not variant.twin:
        members = {feature.name: embeddings[feature.table] for feature in features}
        parts.collection = mxrec.SparseEmbeddingCollection(
            members, drawn.collection == "concatenated", name="collection"
        )
    else:
        parts.embeddings = _ordered(embeddings, variant.reverse_features)
    parts.id_joins = [layers.Concatenate() for feature in features if feature.joined]
    parts.bags = [
        Bags(feature.ragged and not variant.twin, drawn.tables[feature.table].padding)
        for feature in features
        if feature.ragged or feature.weighted
    ]
    parts.poolings = [_pooling(drawn.tables[feature.table]) for feature in features]
    parts.feature_join = Join(variant.reverse_features)
    names = _ordered(("ctr", "cvr"), variant.reverse_heads)
    parts.heads = [_head(name, variant, "tanh") for name in names]
    parts.head_join, parts.top = Join(variant.reverse_heads), _head("top", variant)


def _forward(parts, inputs):
    features, id_joins, ids = _features(parts), iter(parts.id_joins), {}
    bags, weights = iter(parts.bags), {}
    for feature in features:
        ids[feature.name] = inputs[feature.name]
        if feature.joined:
            ids[feature.name] = next(id_joins)([ids[feature.name], inputs[f"{feature.name}_rest"]])
        if feature.ragged or feature.weighted:
            ids[feature.name], own_weights = next(bags)(ids[feature.name])
            weights |= {feature.name: own_weights} if feature.weighted else {}
    tables = {feature.name: parts.drawn.tables[feature.table] for feature in features}
    chosen = {
        name: t.combiner
        for name, t in tables.items()
        if t.pooled_by_call and not parts.variant.twin
    }
    options = {"combiner": chosen, "weights": weights}
    if hasattr(parts, "collection"):
        x = parts.collection(ids, **{option: each for option, each in options.items() if each})
    else:
        embeddings = _ordered(parts.embeddings, parts.variant.reverse_features)
        x = {
            f.name: embeddings[f.table](
                ids[f.name],
                **{option: each[f.name] for option, each in options.items() if f.name in each},
            )
            for f in features
        }
    if isinstance(x, dict):
        pairs = zip(parts.poolings, features, strict=True)
        x = parts.feature_join([pooling(x[feature.name]) for pooling, feature in pairs])
    return parts.top(parts.head_join([head(x) for head in parts.heads]))
