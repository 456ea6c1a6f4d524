"""`init`, `freeze` and `terminate`."""

from mxrec._base import arguments as _arguments
from mxrec._base import runtime as _runtime
from mxrec._config import validation


def init(
    use_dynamic: bool = True,
    use_dynamic_expansion: bool = False,
    *,
    timeout: float = _runtime.Settings.timeout,
    max_pending_bytes: int = _runtime.Settings.max_pending_bytes,
) -> None:
    """Changes the process's settings. It is optional; call it before creating tables.

    Args:
        use_dynamic: False selects static mode, in which every lookup needs a `send_count` and may
            send no more distinct keys than that to one rank.
        use_dynamic_expansion: Tables grow past their `device_vocabulary_size`.
        timeout: Under mpirun, the seconds that a rank waits for another before it ends the job.
        max_pending_bytes: The most that one table holds in gradients computed but not applied.

    Raises:
        RuntimeError: If called again without `terminate` in between.
    """
    settings = _runtime.Settings(
        _arguments.boolean("use_dynamic", use_dynamic),
        _arguments.boolean("use_dynamic_expansion", use_dynamic_expansion),
        _arguments.integer("max_pending_bytes", max_pending_bytes, low=1),
        _arguments.positive_number("timeout", timeout),
    )
    if _runtime.current.initialized:
        raise RuntimeError("mxrec.init() has been called already. Call mxrec.terminate() first.")
    _runtime.current.settings = settings
    _runtime.current.initialized = True


def freeze() -> None:
    """Checks the rules that span all tables and, if they hold, forbids creating more."""
    validation.check_padding_keys_global_params()
    _runtime.current.frozen = True


def terminate() -> None:
    """Forgets all settings and tables. Layers that are still referred to keep their rows."""
    _runtime.current = _runtime.Runtime()
