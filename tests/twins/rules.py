"""The Keras optimizer behind each rule that a program can draw."""

from keras import optimizers

# A large epsilon keeps rounding errors in a gradient near zero from growing into a whole step.
_ADAM = {"epsilon": 1e-2}
_RULES = {
    "sgd": (optimizers.SGD, {}),
    "momentum": (optimizers.SGD, {"momentum": 0.5}),
    "nesterov": (optimizers.SGD, {"momentum": 0.5, "nesterov": True}),
    "adagrad": (optimizers.Adagrad, {}),
    "adam": (optimizers.Adam, _ADAM),
    "amsgrad": (optimizers.Adam, {**_ADAM, "amsgrad": True, "beta_2": 0.75}),
    "adamw": (optimizers.AdamW, {**_ADAM, "weight_decay": 0.25}),
    "ftrl": (optimizers.Ftrl, {"l2_regularization_strength": 0.01}),
    "rmsprop": (optimizers.RMSprop, _ADAM),
    "nadam": (optimizers.Nadam, _ADAM),
}


def learning_rate(rule):
    return optimizers.schedules.ExponentialDecay(rule.rate, 1, 0.9) if rule.schedule else rule.rate


def make(rule, derive=lambda base: base, **options):
    """`derive` may put a subclass in the place of the rule's class."""
    base, settings = _RULES[rule.name]
    return derive(base)(learning_rate(rule), **settings, **options)
