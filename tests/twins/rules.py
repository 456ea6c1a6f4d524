"""The Keras objects behind what a program can draw."""

from keras import constraints, optimizers, regularizers

# A large epsilon keeps rounding errors in a gradient near zero from growing into a whole step.
_ADAM = {"epsilon": 1e-2}
_RULES = {
    "sgd": (optimizers.SGD, {}),
    "decaying_sgd": (optimizers.SGD, {"weight_decay": 0.5}),
    "momentum": (optimizers.SGD, {"momentum": 0.5}),
    "nesterov": (optimizers.SGD, {"momentum": 0.5, "nesterov": True}),
    "adagrad": (optimizers.Adagrad, {}),
    "adam": (optimizers.Adam, _ADAM),
    "amsgrad": (optimizers.Adam, {**_ADAM, "amsgrad": True, "beta_2": 0.75}),
    "adamw": (optimizers.AdamW, {**_ADAM, "weight_decay": 0.25}),
    "ftrl": (optimizers.Ftrl, {"l2_regularization_strength": 0.01}),
    "rmsprop": (optimizers.RMSprop, _ADAM),
    "nadam": (optimizers.Nadam, _ADAM),
    "centered_rmsprop": (optimizers.RMSprop, {**_ADAM, "centered": True, "momentum": 0.5}),
    "adadelta": (optimizers.Adadelta, _ADAM),
    "adamax": (optimizers.Adamax, _ADAM),
    "lion": (optimizers.Lion, {}),
}
CONSTRAINTS = {
    None: None,
    "non_neg": constraints.NonNeg(),
    "max_norm": constraints.MaxNorm(0.6, axis=1),
    "unit_norm": constraints.UnitNorm(axis=1),
}
PENALTY = regularizers.L1L2(0.02, 0.1)
CLIP_LIMIT = 0.1
RATE_SCALE = 0.75  # of a ModelLearningRate


def learning_rate(rule):
    return optimizers.schedules.ExponentialDecay(rule.rate, 1, 0.9) if rule.schedule else rule.rate


def make(rule, derive=lambda base: base, rate=None, **options):
    """`derive` may put a subclass in the place of the rule's class."""
    base, settings = _RULES[rule.name]
    return derive(base)(rate or learning_rate(rule), **settings, **options)
