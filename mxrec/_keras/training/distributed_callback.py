"""`mxrec.callbacks.Distributed`."""

from typing import Any

import keras
import numpy as np

from mxrec._comm.world import current_world, joined_world
from mxrec._keras.anchor import dense_variables
from mxrec._keras.training import averaging
from mxrec._tf import keras_internals


class Distributed(keras.callbacks.Callback):
    """Starts every rank from rank 0's dense weights, and combines the ranks' metrics.

    Under mpirun, `fit` and `evaluate` put it first among their callbacks, so that the others see
    the combined metrics. It adds up the metrics' variables, which is right for all of Keras's own.
    After each epoch it averages weights that are not trained by gradients, such as moving means, by
    each rank's number of samples. Outside mpirun it does nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self._in_epoch = False
        self._epoch_logs: dict[str, float] = {}
        self._combined: list[np.ndarray] = []

    def on_train_begin(self, logs: Any = None) -> None:
        if current_world() is None:
            return
        # A model that is not built yet gets its weights while its first step is traced.
        if apply := averaging.averaging_of(self.model.optimizer):
            apply.prepare = lambda _: averaging.broadcast_weights(self.model)
        averaging.broadcast_weights(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._in_epoch = current_world() is not None

    def on_test_begin(self, logs: Any = None) -> None:
        self._end_training()
        self._combined = []

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        # Keras gives no callback the chance to change the result after the last batch.
        if current_world() is not None:
            self._combine_metrics()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_training()
        if logs is not None:
            logs.update(self._epoch_logs)

    def _end_training(self) -> None:
        """Runs once an epoch, before validation resets the metrics."""
        if not self._in_epoch:
            return
        self._in_epoch = False
        averaging.check_model(self.model)
        world = joined_world()
        share = self._share_of_samples()
        for weight in dense_variables(self.model.non_trainable_weights):
            own = weight.numpy()
            if keras.backend.is_float_dtype(weight.dtype):
                # Averages the differences from rank 0, so that equal weights stay exactly equal.
                first = world.broadcast("dense weights", np.asarray(own))
                difference = np.where(own == first, 0, share * (own - first)).astype(first.dtype)
                weight.assign(first + world.all_reduce("dense weights", difference))
        for layer in keras_internals.layers_of(self.model, keras.layers.BatchNormalization):
            if np.isnan(layer.moving_mean.numpy()).any():
                raise RuntimeError(
                    f"Layer '{layer.name}' holds NaN, as it will after an empty batch. If those "
                    "come from join, compile the model again after calling it."
                )
        self._combined = []
        self._combine_metrics()
        results = self.model.get_metrics_result()
        self._epoch_logs = {
            name: keras.ops.convert_to_numpy(x).tolist() for name, x in results.items()
        }

    def _share_of_samples(self) -> float:
        """Returns this rank's fraction of the epoch's samples.

        If a custom training step has counted no samples, all ranks get the same fraction.
        """
        trackers = (m for m in self.model.metrics if m.name == "loss" and hasattr(m, "count"))
        own = sum(float(tracker.count.numpy()) for tracker in trackers)
        counts = joined_world().all_gather("dense weights", own)
        return own / sum(counts) if sum(counts) else 1 / len(counts)

    def _combine_metrics(self) -> None:
        """Adds what the other ranks have counted since the last call."""
        variables = [variable for metric in self.model.metrics for variable in metric.variables]
        own = [np.asarray(variable.numpy(), np.float64) for variable in variables]
        before = self._combined or [np.zeros_like(values) for values in own]
        gains = np.concatenate(
            [np.zeros(0), *((a - b).ravel() for a, b in zip(own, before, strict=True))]
        )
        totals = joined_world().all_reduce("metrics", gains)
        parts = np.split(totals, np.cumsum([values.size for values in own], dtype=int))
        for variable, old, part in zip(variables, before, parts, strict=False):
            variable.assign(old + part.reshape(old.shape))
        self._combined = [np.asarray(variable.numpy(), np.float64) for variable in variables]


def with_distributed(callbacks: Any) -> Any:
    """Puts `Distributed` first, so that no callback and no result has one rank's metrics alone."""
    is_made = isinstance(callbacks, keras.callbacks.CallbackList)
    given = callbacks.callbacks if is_made else keras.tree.flatten(callbacks or [])
    own = [callback for callback in given if isinstance(callback, Distributed)]
    if not is_made:
        return [*(own or [Distributed()]), *(callback for callback in given if callback not in own)]
    if not own:
        raise RuntimeError(
            "Under mpirun, each rank would report its own metrics. Put "
            "mxrec.callbacks.Distributed() first in the CallbackList, or pass a plain list."
        )
    return callbacks
