"""`SparseEmbedding`."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags import kernels
from mxrec._bags.ids import as_bags, as_keys, as_tensor, times_of
from mxrec._bags.mask import PaddingMask
from mxrec._base import arguments, runtime
from mxrec._config import validation
from mxrec._config.table_config import TableConfig
from mxrec._keras import wrappers
from mxrec._keras.anchor import Anchor, dense_variables
from mxrec._keras.layers import weight_files
from mxrec._keras.layers.lookup_layer import OWN, LookupLayer
from mxrec._keras.layers.warm_start import WarmStart
from mxrec._keras.training.replicas import check_strategy
from mxrec._table.distributed import new_table
from mxrec._table.feature import Feature, look_up
from mxrec._tf import keras_internals
from mxrec._tf.autograph import do_not_convert
from mxrec._tf.library import ops


def _is_one_id_a_sample(ids: Any) -> bool:
    return tf.TensorShape(ids.shape).rank in (0, 1)


class _Setting:
    """A read-only attribute that shows one of the table's arguments.

    A subclass may assign to it, since it may use the name for something of its own.
    """

    def __init__(self, read: Callable[[TableConfig], Any]) -> None:
        self._read = read

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, _owner: Any = None) -> Any:
        if layer is None:
            return self
        return vars(layer).get(self._name, self._read(layer._core.config))

    def __set__(self, layer: Any, value: Any) -> None:
        if type(layer) is SparseEmbedding:
            raise AttributeError(f"Table '{layer.name}' takes `{self._name}` only when created.")
        vars(layer)[self._name] = value


class _NoMatrix:
    """Stands where Keras's `Embedding` has its matrix. A subclass may assign to the name."""

    def __get__(self, layer: Any, _owner: Any = None) -> Any:
        if layer is None:
            return self
        raise AttributeError(
            f"Table '{layer.name}' has no matrix `embeddings`, since its keys are not row numbers. "
            "For the best keys use layer.table.top_k(queries, k), for negatives "
            "layer.table.random_keys(count), and for all keys and rows, with their gradient, "
            "layer.table.export()."
        )


@keras.saving.register_keras_serializable(package="mxrec")
class SparseEmbedding(LookupLayer):
    """An embedding for any int64 id or string, with no vocabulary and no collisions.

    A key gets its row when a gradient is first applied to it. The rows train as a dense weight
    would: by the rule, the rate and the clipping of the model's optimizer.

    >>> layer = mxrec.SparseEmbedding(4, combiner="mean")
    >>> layer(tf.ragged.constant([[2**62, -7], [], [5]])).shape
    TensorShape([3, 4])

    Args:
        dim: The width of a row, 1 to 8192.
        *sizes: Must be empty. Keras's `Embedding(1000, 16)` becomes `SparseEmbedding(16)`.
        combiner: None gives a row for each id. `"sum"`, `"mean"`, `"max"` or `"sqrtn"` reduces
            the ids' last axis; 1-D ids are then one id a sample.
        optimizer: None follows the model's optimizer. To give the table its own, pass `"sgd"`,
            `"adagrad"`, `"adam"`, `"adamw"`, `"rmsprop"`, `"adadelta"`, `"adamax"`, `"nadam"`,
            `"lion"`, `"ftrl"` or `"rowwise_adagrad"`, or an object of that kind. Either way, a
            row's moments advance only at the steps that have a gradient for it.
        row_dtype: `"float32"`, or `"bfloat16"` or `"float16"` for half the bytes. Arithmetic and
            the optimizer's state stay float32, and updates are rounded stochastically.
        embeddings_initializer: Zeros, ones, constant, uniform, normal or truncated normal, by Keras
            name or object; also Glorot's, He's or LeCun's if the table has a size. A key's initial
            row depends on the seed and the key, and shrinks with the table's weight decay.
        embeddings_regularizer: Keras's `L1`, `L2` or `L1L2`. It adds nothing to the loss that is
            reported.
        embeddings_constraint: Keras's `NonNeg`, or `MaxNorm`, `MinMaxNorm` or `UnitNorm` with
            `axis=1`. Each step applies it to the rows that it changes.
        decay_absent_rows: Whether weight decay and the regularizer also reach the rows that a
            batch lacks, as in Keras. A large table visits them in turns.
        seed: Defaults to the initializer's seed, or else is drawn from Keras's global seed.
        default_value: What a key without a row reads outside training: a number, or `dim` of them.
        mask_zero: As in Keras: the id 0 has a row like any other, but is masked. Bags leave it out.
        padding_idx: A key (or string) that means "nothing": it reads zeros, is left out of bags,
            is masked, and is never stored.
        padding_keys: Keys whose rows are never updated. They are masked and left out of bags.
        padding_keys_mask: Must be True exactly when there are `padding_keys`.
        padding_keys_len: With `padding_keys`, the number of ids in a batch.
        keep_strings: Keeps each string id beside its row, for `table.export(strings=True)`.
        device_vocabulary_size: The most rows that the table may hold. None lets it grow.
        host_vocabulary_size: If positive, the most rows in RAM instead.
        ssd_vocabulary_size: How many more rows may lie in files.
        ssd_data_path: The folder for those files, or a list of folders.
        when_full: What a new key does to a table at its size: `"error"`, or evict the key that was
            trained least recently (`"lru"`) or least often (`"lfu"`).
        count_keys: Counts how often each key is trained, for `table.usage` and
            `table.random_keys`. A table with `when_full="lfu"` does so anyway.
        send_count: In static mode, the most distinct keys that one lookup sends to one rank.
        all2all_gradients_op: Under mpirun, `"sum_gradients"` steps by the sum of the ranks'
            gradients, and not by their mean.
        is_dp: If True, every rank keeps the whole table. Otherwise each keeps a share.
        is_grad: If False, no lookup gives the table a gradient.
        is_save: If False, saved models and weights leave the table out.
        access_threshold: A key gets its row only once its count reaches this.
        eviction_threshold: `table.evict()` removes keys not trained for this many steps or, if
            training brings `timestamps`, this much time.
        faae_coefficient: What each occurrence adds to a key's count.
        name: The name of the layer and its table.
        **layer_kwargs: The arguments of every Keras layer. `dtype` is that of the output.

    Call arguments:
        ids: Integers or strings: a dense tensor, `tf.RaggedTensor` or `tf.SparseTensor`.
        weights: With a combiner other than `"max"`, a weight for each id, in the same structure.
        timestamps: An integer for each sample: when it happened.
        training: If True, a key without a row reads its initial value, not `default_value`,
            if the table is trainable. None means True if a tape records the lookup.
        combiner: Replaces the layer's combiner for this call. None turns pooling off.

    Attributes:
        table: Direct access to the rows.
    """

    def __init__(
        self,
        dim: Any = None,
        *sizes: Any,
        combiner: str | None = None,
        optimizer: Any = None,
        row_dtype: Any = "float32",
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        decay_absent_rows: bool = True,
        seed: int | None = None,
        default_value: Any = 0.0,
        mask_zero: bool = False,
        padding_idx: int | str | None = None,
        padding_keys: Any = None,
        padding_keys_mask: bool = False,
        padding_keys_len: int | None = None,
        keep_strings: bool = False,
        device_vocabulary_size: int | None = None,
        host_vocabulary_size: int = 0,
        ssd_vocabulary_size: int = 0,
        ssd_data_path: Any = None,
        when_full: str = "error",
        count_keys: bool = False,
        send_count: int | None = None,
        all2all_gradients_op: str = "sum_gradients_and_div_by_ranksize",
        is_dp: bool = False,
        is_grad: bool = True,
        is_save: bool = True,
        access_threshold: int | None = None,
        eviction_threshold: int | None = None,
        faae_coefficient: int = 1,
        name: str | None = None,
        **layer_kwargs: Any,
    ) -> None:
        given = dict(locals())
        if sizes or layer_kwargs.keys() & {"input_dim", "output_dim"}:
            width = layer_kwargs.get("output_dim", (dim, *sizes)[-1] or "dim")
            raise ValueError(
                "SparseEmbedding has no vocabulary, so it takes the width of a row and no "
                f"`input_dim`. Write mxrec.SparseEmbedding({width}). To bound the table, add "
                "`device_vocabulary_size`."
            )
        super().__init__(name=name, **layer_kwargs)
        check_strategy(self.name)
        if not tf.compat.v1.executing_eagerly_outside_functions():
            raise RuntimeError(
                f"Table '{self.name}' cannot be created in a tf.Graph. Create it eagerly, and use "
                "tf.function. To run a model in a Session, load the result of model.export there."
            )
        wrappers.install("table")
        self._combiner = None if combiner is None else arguments.mode("combiner", combiner)
        with keras_internals.creating_state():
            if isinstance(padding_idx, str | bytes):
                given["padding_idx"] = int(as_keys(tf.constant(padding_idx)))
            config = TableConfig.parse(self.name, given)
            self._core = new_table(config)
            if not keras_internals.is_automatic(self.name, type(self)):
                self._core.labels["name"].add(self.name)
            with keras.name_scope(self.name):
                anchor = Anchor(self._core, trainable=config.is_grad)
        self.table, self._anchor = anchor.public, anchor
        self._anchor.trainable = config.is_grad and self.trainable
        self._lookups_by_graph: weakref.WeakKeyDictionary[tf.Graph, int] = (
            weakref.WeakKeyDictionary()
        )
        self.supports_masking = self._combiner is None
        self.built = True
        runtime.current.tables.add(self._core)

    @classmethod
    def from_embedding(
        cls, layer: keras.layers.Embedding, keys: Any = None, **overrides: Any
    ) -> "SparseEmbedding":
        """Returns a new layer that starts with the rows and settings of a Keras `Embedding`.

        >>> trained = keras.layers.Embedding(2, 1, weights=[np.array([[0.5], [2.0]])])
        >>> mxrec.SparseEmbedding.from_embedding(trained, ["a", "b"])(["b"]).numpy().tolist()
        [[2.0]]

        Args:
            layer: A built layer. Its width, name, type, trainability, regularizers, constraint
                and mask are taken over, and its initializer if a table can have it. The state of
                its optimizer is not.
            keys: The id of each row, all distinct, such as a lookup layer's `get_vocabulary()`.
                Defaults to the rows' numbers. If row 0 is masked and gets another id than 0, that
                id becomes the `padding_idx`. A vocabulary's row for unknown ids, that of `"[UNK]"`
                or -1, becomes the `default_value`.
            **overrides: Arguments of `SparseEmbedding`, which override the settings of `layer`.
        """
        source = WarmStart(layer, keys)
        created = cls(**source.layer_arguments() | overrides)
        source.copy_into(created._core)
        return created

    embeddings = _NoMatrix()
    mask_zero = _Setting(lambda config: config.padding.mask_zero)
    embeddings_regularizer = _Setting(
        lambda c: keras.regularizers.get(c.embeddings_regularizer.config)
    )
    embeddings_constraint = _Setting(
        lambda c: keras.constraints.get(c.embeddings_constraint.config)
    )

    @property
    def dim(self) -> int:
        return self._core.config.dim

    @property
    def combiner(self) -> str | None:
        return self._combiner

    @do_not_convert
    def __call__(
        self,
        ids: Any,
        weights: Any = None,
        timestamps: Any = None,
        training: bool | None = None,
        *,
        combiner: str | None = OWN,
        **kwargs: Any,
    ) -> Any:
        # Keras refuses lists, and its own conversion could change an array's type.
        pooling = self._pooling(combiner)
        if weights is not None:
            kwargs["weights"] = self._as_weights(weights, pooling)
        return self._run(self._as_ids(ids), timestamps, training, combiner, kwargs)

    def call(
        self,
        ids: Any,
        weights: Any = None,
        timestamps: Any = None,
        training: bool | None = None,
        *,
        combiner: str | None = OWN,
        # `sparse_lookup` sets these for one lookup. Stored functional models have them by name.
        _send_count: Any = None,
        _is_grad: bool = True,
        _default_value: Any = None,
    ) -> Any:
        feature = self._feature(ids, weights, timestamps, training, combiner, _send_count, _is_grad)
        feature = dataclasses.replace(feature, default_value=_default_value)
        return look_up([feature], training)[0]

    def _pooling(self, combiner: Any) -> str | None:
        """Returns the combiner to use, given the `combiner` argument of a call."""
        if combiner == OWN:
            return self._combiner
        return None if combiner is None else arguments.mode("combiner", combiner)

    def _has_unpooled_output(self, combiner: Any) -> bool:
        return self._pooling(combiner) is None

    def _as_ids(self, ids: Any) -> Any:
        ids = self._core.as_ids(ids)
        if ids.dtype == "string":
            self._core.config.padding.check_strings(self.name)
        return ids

    def _as_weights(self, weights: Any, pooling: str | None) -> Any:
        if pooling in (None, "max"):
            raise ValueError(
                f"Table '{self.name}' has combiner={pooling!r}, which takes no `weights`. "
                "Use 'sum', 'mean' or 'sqrtn'."
            )
        return as_tensor(weights, tf.float32)

    def _feature(
        self,
        ids: Any,
        weights: Any,
        timestamps: Any,
        training: bool | None,
        combiner: Any,
        send_count: Any = None,
        is_grad: bool = True,
    ) -> Feature:
        ids = self._as_ids(ids)  # Some of Keras's wrappers go straight to `call`.
        pooling, table = self._pooling(combiner), kernels.current.get().table(self._core)
        bags = as_bags(ids, weights, pooled=pooling is not None)
        feature = Feature(table, bags, pooling, self.compute_dtype)
        if table.is_frozen:
            return feature
        trains = is_grad and self._anchor.trainable
        anchor = self._anchor_value() if trains or keras_internals.stateless_scope() else None
        if trains and table.config.storage.keep_strings and ids.dtype != tf.string:
            self._refuse_integers()
        return dataclasses.replace(
            feature,
            anchor=anchor if trains else None,
            times=times_of(timestamps, ids, bags) if trains and timestamps is not None else None,
            send_count=self._check_lookup(ids, send_count, bool(training)),
        )

    def _refuse_integers(self) -> None:
        if not (keras_internals.is_symbolic() or keras_internals.is_tracing_spare_signature()):
            raise TypeError(
                f"Table '{self.name}' has keep_strings=True, but was given integer ids. Pass the "
                "strings themselves, or leave keep_strings out."
            )

    def _anchor_value(self) -> tf.Variable | tf.Tensor:
        value = self._anchor.value
        if value is self._anchor._value:
            return value
        value = tf.convert_to_tensor(value)
        if not keras_internals.is_symbolic():
            ops.mxrec_table_check_anchor(self._core.handle, value)
        return value

    def _check_lookup(self, ids: Any, send_count: Any, training: bool) -> int:
        if keras_internals.is_symbolic():
            return 0
        check_strategy(self.name)
        limit = self._core.config.check_lookup(ids, send_count, training)
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph()
            self._lookups_by_graph[graph] = self._lookups_by_graph.get(graph, 0) + 1
            validation.check_emb_multi_lookup_times(self._lookups_by_graph[graph], self.name)
        validation.check_padding_keys_global_params()
        return limit

    def compute_output_shape(
        self, ids_shape: Any, combiner: str | None = OWN
    ) -> tuple[int | None, ...]:
        reduces = self._pooling(combiner) is not None and len(ids_shape) > 1
        return (*(ids_shape[:-1] if reduces else ids_shape), self.dim)

    def compute_output_spec(
        self, ids: keras.KerasTensor, *_: Any, **kwargs: Any
    ) -> keras.KerasTensor:
        chosen = {"combiner": kwargs["combiner"]} if "combiner" in kwargs else {}
        shape = self.compute_output_shape(ids.shape, **chosen)
        ragged = isinstance(ids, tf.RaggedTensor) or getattr(ids, "ragged", False)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ragged and len(shape) > 2)

    def compute_mask(self, ids: Any, previous_mask: Any = None) -> Any:
        return self._mask(ids, previous_mask, self._combiner_of_call())

    def _mask(self, ids: Any, previous_mask: Any, combiner: Any) -> Any:
        if self._pooling(combiner) is not None:
            return None
        ids, config = self._core.as_ids(ids), self._core.config
        # With one id for each sample, a mask would drop the sample from the loss. Only mask_zero
        # masks such ids, because Keras's mask_zero does.
        padding = (
            [0] * config.padding.mask_zero if _is_one_id_a_sample(ids) else config.padding.keys
        )
        if not (padding or isinstance(ids, tf.SparseTensor) or getattr(ids, "sparse", False)):
            return previous_mask
        mask = PaddingMask(padding)(ids)
        return mask if previous_mask is None else keras.ops.logical_and(mask, previous_mask)

    def save_own_variables(self, store: Any) -> None:
        weight_files.save(self._core, store)
        for name, variable in self._dense_variables().items():
            store[name] = variable

    def load_own_variables(self, store: Any) -> None:
        dense = self._dense_variables()
        # A file of version 1 may lack all of a subclass's dense variables, because release 0.1 did
        # not save them. Release 0.2 also wrote version 1, for a table with no extras.
        lacking = [variable.path for name, variable in dense.items() if name not in store]
        if lacking and (
            len(lacking) < len(dense)
            or int(np.asarray(store["format_version"]) if "format_version" in store else 1) > 1
        ):
            raise ValueError(
                f"The file has no {lacking} for table '{self.name}'. Build the layer as it was "
                "saved."
            )
        weight_files.load(self._core, store, type(self))
        for name in dense.keys() & store.keys():
            dense[name].assign(store[name])
        if lacking:
            warnings.warn(f"The file has no '{lacking[0]}', which stays as it is.", stacklevel=2)

    def _dense_variables(self) -> dict[str, keras.Variable]:
        """Returns the dense variables that a subclass has added, by their names in a file."""
        own = dense_variables(keras_internals.own_variables(self))
        return {f"dense_{number}": variable for number, variable in enumerate(own)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SparseEmbedding":
        # A model that release 0.2 stored keeps its behaviour: absent rows do not decay. A model
        # that release 0.1 stored may also pad string ids with an integer, so that is accepted.
        is_old, config = "is_save" in config and "decay_absent_rows" not in config, dict(config)
        is_lenient = config.pop("lenient_padding", is_old)
        layer = super().from_config(config | ({"decay_absent_rows": False} if is_old else {}))
        if is_lenient:
            layer._core.config = layer._core.config.with_lenient_padding()
        return layer

    def get_config(self) -> dict[str, Any]:
        options, own = self._core.config, self.table.optimizer
        with tf.init_scope():
            seed = int(self._core.stats().table_seed)  # Loading weights replaces the table's seed.
        config = super().get_config() | options.arguments()
        if options.padding.is_lenient and options.padding.integer_key is not None:
            config["lenient_padding"] = True
        optimizer = own and keras_internals.serialize_as_shared(own)
        return config | {"combiner": self._combiner, "optimizer": optimizer, "seed": seed}
