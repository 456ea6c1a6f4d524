"""The model's optimizer, with the wrappers and subclasses that users put around it."""

import functools

import keras
import tensorflow as tf

import mxrec

from . import dense, programs, rules

_CHANGES = {"halving": lambda g: g / 2, "clipping": lambda g: tf.clip_by_value(g, -0.05, 0.05)}


class Harmless:
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


class Clipping:
    def apply(self, grads, trainable_variables=None):
        super().apply(list(map(_CHANGES["clipping"], grads)), trainable_variables)


@keras.saving.register_keras_serializable("twins")
class Wrapper(keras.optimizers.Optimizer):
    def __init__(self, inner, change, name=None):
        super().__init__(learning_rate=0.0, name=name)
        self.inner, self.change = inner, change

    @property
    def variables(self):
        return super().variables + self.inner.variables

    def build(self, variables):
        self.inner.build(variables)
        super().build(variables)

    def scale_loss(self, loss):
        return self.inner.scale_loss(loss)

    def apply(self, grads, trainable_variables=None):
        if not self.built:
            self.build(trainable_variables)
        self.inner.apply(list(map(_CHANGES[self.change], grads)), trainable_variables)

    def get_config(self):
        inner = keras.saving.serialize_keras_object(self.inner)
        return {"inner": inner, "change": self.change, "name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(**{**config, "inner": keras.saving.deserialize_keras_object(config["inner"])})


@functools.cache
def _derive(mixins, base):
    if not mixins:
        return base
    name = "".join(each.__name__ for each in (*mixins, base))
    return keras.saving.register_keras_serializable("twins")(type(name, (*mixins, base), {}))


def make(drawn, twin):
    """Returns the optimizer to compile with, and the one inside it that tables may share."""
    outer, inner = _make(drawn, twin)
    return outer if twin else mxrec.distributed.DistributedOptimizer(outer), inner


def _make(drawn, twin):
    own_rules = (dense.OwnRules,) if twin else ()
    mixins = {"subclass": (Harmless,), "clipping_subclass": (Clipping,)}.get(drawn.wrapper, ())
    inner = rules.make(
        drawn.rule,
        functools.partial(_derive, mixins + own_rules),
        gradient_accumulation_steps=drawn.accumulation,
        loss_scale_factor=drawn.loss_scale_factor,
        global_clipnorm=rules.CLIP_LIMIT if drawn.clip else None,
        use_ema=drawn.ema,
        name="inner",
    )
    if drawn.wrapper == "loss_scale":
        return keras.optimizers.LossScaleOptimizer(inner, 1024.0, dynamic_growth_steps=2), inner
    if drawn.wrapper in _CHANGES:
        return Wrapper(inner, drawn.wrapper), inner
    if drawn.wrapper == "multi" and hasattr(keras.optimizers, "MultiOptimizer"):
        # It does not accumulate, so two tables may step at different times.
        other = rules.make(
            programs.Rule("sgd", 0.1), functools.partial(_derive, own_rules), name="other"
        )
        routes = keras.optimizers.OptimizerMap(inner, {"(.*/)?(cvr|items)/.*": other})
        return keras.optimizers.MultiOptimizer(routes, drawn.loss_scale_factor), inner
    return inner, inner
