"""`init`, `freeze` and `terminate`."""

from typing import Any

from mxrec._base import arguments, runtime
from mxrec._comm import launchers
from mxrec._config import validation
from mxrec._recsdk import recsdk_arguments


def init(
    use_dynamic: bool = True,
    use_dynamic_expansion: bool = False,
    *,
    timeout: float = runtime.Settings.timeout,
    max_pending_bytes: int = runtime.Settings.max_pending_bytes,
    wire_dtype: str = runtime.Settings.wire_dtype,
    **recsdk_keywords: Any,
) -> None:
    """Changes the process's settings. It is optional; call it before creating tables.

    Args:
        use_dynamic: False selects static mode, in which every lookup needs a `send_count` and may
            send no more distinct keys than that to one rank.
        use_dynamic_expansion: Tables grow past their `device_vocabulary_size`.
        timeout: Under mpirun, the seconds that a rank waits for another before it ends the job.
        max_pending_bytes: The most that one table holds in gradients computed but not applied.
        wire_dtype: Under mpirun, `"bfloat16"` rounds the rows and gradients that tables exchange
            in training, which halves their bytes.
        **recsdk_keywords: The other arguments of Ascend RecSDK's `init`. Those that only steer its
            pipeline, such as `train_steps` and `if_load`, have no effect. The guide to moving from
            RecSDK lists them all.

    Raises:
        ValueError: For an argument of RecSDK's that would change what is saved or restored, or
            which ranks there are.
        RuntimeError: If called again without `terminate` in between.
    """
    recsdk_arguments.check(init, recsdk_keywords)
    settings = runtime.Settings(
        arguments.boolean("use_dynamic", use_dynamic),
        arguments.boolean("use_dynamic_expansion", use_dynamic_expansion),
        arguments.integer("max_pending_bytes", max_pending_bytes, low=1),
        arguments.positive_number("timeout", timeout),
        arguments.choice("wire_dtype", wire_dtype, ("float32", "bfloat16")),
    )
    if runtime.current.initialized:
        raise RuntimeError("mxrec.init() has been called already. Call mxrec.terminate() first.")
    launchers.mark_as_rank()
    runtime.current.settings = settings
    runtime.current.initialized = True


def freeze() -> None:
    """Checks the rules that span all tables and, if they hold, forbids creating more."""
    validation.check_padding_keys_global_params()
    runtime.current.frozen = True


def terminate() -> None:
    """Forgets all settings and tables. Layers that are still referred to keep their rows."""
    runtime.current = runtime.Runtime()
