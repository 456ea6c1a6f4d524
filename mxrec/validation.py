"""The rules that a table's setup must meet. `SparseEmbedding` runs them itself."""

from mxrec._config.validation import (
    MAX_VOCABULARY_SIZE,
    MULTI_LOOKUP_TIMES,
    check_and_format_emb_padding_keys,
    check_emb_init_params,
    check_emb_lookup_params,
    check_emb_multi_lookup_times,
    check_padding_keys_global_params,
)

__all__ = [
    "MAX_VOCABULARY_SIZE",
    "MULTI_LOOKUP_TIMES",
    "check_and_format_emb_padding_keys",
    "check_emb_init_params",
    "check_emb_lookup_params",
    "check_emb_multi_lookup_times",
    "check_padding_keys_global_params",
]
