"""`create_table`."""

import os
from typing import Any

from mxrec._bags.ids import check_key_dtype
from mxrec._base import arguments, runtime
from mxrec._comm.launchers import rank_count
from mxrec._config.table_config import SUM_OF_RANKS, dim_of
from mxrec._keras.layers.embedding import SparseEmbedding
from mxrec._recsdk import initializers, recsdk_arguments
from mxrec._table.table import core_of


def create_table(
    key_dtype: Any,
    dim: Any,
    name: str,
    emb_initializer: Any,
    device_vocabulary_size: int | None = None,
    host_vocabulary_size: int = 0,
    ssd_vocabulary_size: int = 0,
    ssd_data_path: Any = None,
    is_save: bool = True,
    is_dp: bool = False,
    init_param: float = 1.0,
    all2all_gradients_op: str = SUM_OF_RANKS,
    enable_merge: bool = False,
    padding_keys: Any = None,
    padding_keys_mask: bool = False,
    padding_keys_len: int | None = None,
    value_dtype: Any = "float32",
    shard_num: int = 1,
    fusion_optimizer_var: bool = True,
    hashtable_threshold: int = 0,
    **layer_arguments: Any,
) -> SparseEmbedding:
    """Makes a `SparseEmbedding` from the arguments of Ascend RecSDK's function of this name.

    >>> ones = tf.compat.v1.ones_initializer()
    >>> table = mxrec.create_table(tf.int64, 2, "items", ones, init_param=0.5, optimizer="adagrad")
    >>> mxrec.sparse_lookup(table, [7, -1], is_train=True).numpy().tolist()
    [[0.5, 0.5], [0.0, 0.0]]

    Args:
        key_dtype: An integer type or string. Keys are stored as int64 in every case.
        dim: The width of a row: an integer, or a 1-D shape.
        name: The name of the layer and its table.
        emb_initializer: One that `SparseEmbedding` takes, or the same of TensorFlow 1 or 2. A table
            whose only bound is `device_vocabulary_size` also takes a variance scaling, such as
            Glorot's, for which its shape is a rank's slice of that size by `dim`.
        device_vocabulary_size: The most rows that the table may hold. None lets it grow.
        host_vocabulary_size: If positive, the most rows in RAM instead.
        ssd_vocabulary_size: How many more rows may lie in files.
        ssd_data_path: The folder for those files, or a list of folders. Defaults to the working
            directory.
        is_save: If False, saved models and weights leave the table out.
        is_dp: If True, every rank keeps the whole table. Otherwise each keeps a share.
        init_param: A factor from -10 to 10 on every initial value.
        all2all_gradients_op: `"sum_gradients"` adds up the ranks' gradients, and
            `"sum_gradients_and_div_by_ranksize"` averages them.
        enable_merge: Must be False.
        padding_keys: Keys whose rows are never updated.
        padding_keys_mask: Must be True exactly when there are `padding_keys`.
        padding_keys_len: With `padding_keys`, the number of ids in a batch.
        value_dtype: Must be float32. For 16-bit rows, pass `row_dtype`.
        shard_num: Has no effect, as in RecSDK.
        fusion_optimizer_var: Has no effect, as in RecSDK.
        hashtable_threshold: Has no effect, as in RecSDK.
        **layer_arguments: Other arguments of `SparseEmbedding`, such as `optimizer`. `padding_idx`
            defaults to -1, which is RecSDK's "no key".

    Raises:
        ValueError: For an argument that would change results in RecSDK and cannot here.
    """
    check_key_dtype(key_dtype, name)
    layer_arguments = recsdk_arguments.sift(
        "create_table",
        {
            "enable_merge": enable_merge,
            "value_dtype": value_dtype,
            "shard_num": shard_num,
            "fusion_optimizer_var": fusion_optimizer_var,
            "hashtable_threshold": hashtable_threshold,
            **layer_arguments,
        },
    )

    def matrix_shape() -> tuple[int, int] | None:
        size = arguments.optional_integer("device_vocabulary_size", device_vocabulary_size, low=1)
        if size is None or host_vocabulary_size or runtime.current.settings.use_dynamic_expansion:
            return None
        return -(-size // (1 if is_dp else rank_count())), dim_of(dim)

    layer = SparseEmbedding(
        dim,
        name=name,
        embeddings_initializer=initializers.as_keras(emb_initializer, init_param, matrix_shape),
        device_vocabulary_size=device_vocabulary_size,
        host_vocabulary_size=host_vocabulary_size,
        ssd_vocabulary_size=ssd_vocabulary_size,
        ssd_data_path=(ssd_data_path or os.curdir) if ssd_vocabulary_size else None,
        is_save=is_save,
        is_dp=is_dp,
        all2all_gradients_op=all2all_gradients_op,
        padding_keys=padding_keys,
        padding_keys_mask=padding_keys_mask,
        padding_keys_len=padding_keys_len,
        **{"padding_idx": -1, **layer_arguments},
    )
    table = core_of(layer.table)
    if table.config.padding.integer_key == -1 and "padding_idx" not in layer_arguments:
        table.config = table.config.with_lenient_padding()  # The default -1 allows string ids.
    return layer
