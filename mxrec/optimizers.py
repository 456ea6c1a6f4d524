"""What Keras's optimizers lack for tables."""

from typing import Any, NoReturn

import keras

from mxrec._base import arguments

__all__ = ["ModelLearningRate", "RowwiseAdagrad"]


@keras.saving.register_keras_serializable(package="mxrec")
class ModelLearningRate(keras.optimizers.schedules.LearningRateSchedule):
    """As the `learning_rate` of a table's optimizer: the rate of the model's optimizer.

    It is read at each step, so schedules, `ReduceLROnPlateau` and `LearningRateScheduler` reach
    the rows.

    >>> rate = mxrec.optimizers.ModelLearningRate(scale=10.0)
    >>> layer = mxrec.SparseEmbedding(8, optimizer=keras.optimizers.Adagrad(rate))

    Args:
        scale: What the model's rate is multiplied by.
    """

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = arguments.finite_number("scale", scale, low=0)

    def __call__(self, step: Any) -> NoReturn:
        raise ValueError(
            "ModelLearningRate has no value of its own: it is for a table's optimizer, and follows "
            "the model's. Give the model's optimizer a number or a schedule, and read "
            "model.optimizer.learning_rate."
        )

    def get_config(self) -> dict[str, Any]:
        return {"scale": self.scale}


@keras.saving.register_keras_serializable(package="mxrec")
class RowwiseAdagrad(keras.optimizers.Optimizer):
    """Adagrad with one accumulator a row, so that its state is 4 bytes a key at any width.

    A step adds the row's mean squared gradient to the accumulator, then subtracts
    `learning_rate * gradient / sqrt(accumulator + epsilon)` from the row. It trains ordinary
    variables too, whose last axis is then the row.

    >>> layer = mxrec.SparseEmbedding(8, optimizer=mxrec.optimizers.RowwiseAdagrad(0.05))

    Args:
        learning_rate: A float, a schedule or a callable.
        initial_accumulator_value: Where each accumulator starts.
        epsilon: Keeps the divisor above zero.
        **kwargs: The arguments of every Keras optimizer.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        if not initial_accumulator_value >= 0:
            raise ValueError(
                "`initial_accumulator_value` must be at least 0. "
                f"Received: initial_accumulator_value={initial_accumulator_value}"
            )
        self.initial_accumulator_value = initial_accumulator_value
        self.epsilon = epsilon

    def build(self, variables: list[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        start = keras.initializers.Constant(self.initial_accumulator_value)
        self._accumulators = [
            self.add_variable(
                (*variable.shape[:-1], 1) if len(variable.shape) else (),
                start,
                variable.dtype,
                name=f"accumulator_{i}",
            )
            for i, variable in enumerate(variables)
        ]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        # Made dense, so that the slices of a repeated index are summed before they are squared.
        gradient = keras.ops.add(keras.ops.zeros(variable.shape, gradient.dtype), gradient)
        gradient = keras.ops.cast(gradient, variable.dtype)
        squares = keras.ops.square(gradient)
        if len(variable.shape):
            squares = keras.ops.mean(squares, axis=-1, keepdims=True)
        accumulator = self._accumulators[self._get_variable_index(variable)]
        self.assign_add(accumulator, squares)
        rate = keras.ops.cast(learning_rate, variable.dtype)
        self.assign_sub(variable, rate * gradient / keras.ops.sqrt(accumulator + self.epsilon))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "initial_accumulator_value": self.initial_accumulator_value,
            "epsilon": self.epsilon,
        }
