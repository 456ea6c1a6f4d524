"""Draws a program from a seed, as plain data."""

import dataclasses
import random

KEYS = {
    "small": (1, 2, 3, 4, 5),
    # The first two are equal as float64, and the next two as int32.
    "big": (2**53, 2**53 + 1, 5, 5 + 2**32, -(2**63)),
    "strings": ("a", "b", "c", "dd", "é"),
}
UNTRAINED_KEY = {"small": 9, "big": 2**53 + 2, "strings": "never"}
PADDING = 0

FORMS = ("functional", "subclassed", "sequential", "no_input", "nested", "nested_subclassed")
COMBINERS = ("sum", "mean", "sqrtn", "max")
TABLE_RULES = (
    "sgd",
    "momentum",
    "nesterov",
    "adagrad",
    "adam",
    "amsgrad",
    "adamw",
    "ftrl",
    "decaying_sgd",
)
MODEL_RULES = (*TABLE_RULES, "rmsprop", "nadam")
RARER_RULES = ("centered_rmsprop", "adadelta", "adamax", "lion")
# Under these, a zero gradient does to a dense row what a table does to a row that no id names.
SPARSE_RULES = ("sgd", "decaying_sgd", "adagrad")
DECAYING_RULES = ("adamw", "decaying_sgd")
CLIPPINGS = ("clipvalue", "clipnorm", "global_clipnorm")
CONSTRAINTS = ("non_neg", "max_norm", "unit_norm")
KNOWN_WRAPPERS = ("loss_scale", "multi", "subclass")
CLIPPING_WRAPPERS = ("clipping", "clipping_subclass")  # by value, which a table may refuse
FOREIGN_WRAPPERS = ("halving", *CLIPPING_WRAPPERS)
KERAS_LOOPS = ("fit", "train_on_batch")
TAPE_LOOPS = ("apply", "apply_gradients", "traced_apply")
EXPLICIT_LOOPS = ("explicit", "by_hand")
# These make the new model themselves, and compile it. The others fill a model that was rebuilt.
WHOLE_MODEL_WAYS = ("keras", "pickle", "deepcopy", "legacy_h5")
FILE_WAYS = ("weights_h5", "tf_checkpoint", "checkpoint")
SNAPSHOT_WAYS = ("set_weights", "pickled_weights", "numpy_state_tree")
LIVE_WAYS = ("clone", "assign", "state_tree")
ARRAY_WAYS = ("computed_weights", "assign_array")
WAYS = WHOLE_MODEL_WAYS + FILE_WAYS + SNAPSHOT_WAYS + LIVE_WAYS + ARRAY_WAYS
EXPORTS = ("export", "saved_model", "saved_module", "export_model")


@dataclasses.dataclass(frozen=True)
class Rule:
    name: str
    rate: float
    schedule: bool = False


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    rule: Rule
    initial: float
    default: float  # rises with the table's place, so it tells apart even unnamed tables
    rows: int  # how many of the keys have a row at the start
    combiner: str | None = None
    padding: bool = False
    untrainable: bool = False
    ssd: bool = False
    subclassed: bool = False
    no_decay: bool = False
    clipping: str | None = None
    follows_rate: bool = False  # it has a ModelLearningRate
    penalty: bool = False
    constraint: str | None = None
    mask_zero: bool = False  # its padding is that, and no padding_idx
    pooled_by_call: bool = False  # the layer has another combiner than its calls
    keep_strings: bool = False
    warm: bool = False  # its first rows come from a Keras Embedding
    follows: bool = False  # it has no optimizer of its own, and `rule` is the model's
    half: bool = False  # its policy is mixed_float16


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    table: int
    joined: bool = False  # its ids come as two inputs, which Concatenate joins
    ragged: bool = False  # its padding is cut out before the lookup
    weighted: bool = False


@dataclasses.dataclass(frozen=True)
class Model:
    form: str
    keys: str
    dim: int
    tables: tuple[Table, ...]
    features: tuple[Feature, ...]
    collection: str | None = None
    named: bool = True

    @property
    def is_sequential(self):
        return self.form in ("sequential", "no_input")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    rule: Rule
    shared: bool = False  # the tables are given this very object
    wrapper: str | None = None
    accumulation: int | None = None
    loss_scale_factor: float | None = None
    clip: bool = False
    ema: bool = False

    @property
    def may_be_refused(self):
        return self.ema and "use_ema"


@dataclasses.dataclass(frozen=True)
class Train:
    loop: str
    steps: int
    graph: bool = False
    training: bool | None = True
    steps_per_execution: int = 1
    overflow: bool = False  # the second batch has an infinite label
    clips_by_hand: bool = False  # by the global norm, between the tape and the optimizer
    halves_rate: bool = False  # a callback does


@dataclasses.dataclass(frozen=True)
class Toggle:
    """Makes a table untrainable, or trainable again."""

    table: int


@dataclasses.dataclass(frozen=True)
class Move:
    """Goes on with a copy of the model."""

    way: str
    reorder: bool = False
    from_larger: bool = False  # the checkpoint is of a model with one more table and layer


@dataclasses.dataclass(frozen=True)
class Rewind:
    """Saves, trains, and loads what was saved into the same model."""

    way: str
    train: Train


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Saves a checkpoint for a later delta to build on."""


@dataclasses.dataclass(frozen=True)
class Export:
    way: str


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    model: Model
    optimizer: Optimizer
    explicit: bool  # its loops step the tables themselves
    actions: tuple[Train | Toggle | Move | Rewind | Checkpoint | Export, ...]


class _Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability


def draw(seed):
    dice = _Dice(seed)
    explicit = dice.chance(0.12)
    optimizer = _optimizer(dice, explicit)
    model = _model(dice, optimizer)
    actions = _actions(dice, model, optimizer, explicit)
    if not optimizer.shared and dice.chance(0.2):
        optimizer = dataclasses.replace(optimizer, clip=True)
    tables = tuple(_with_options(dice, table, model, optimizer) for table in model.tables)
    if model.form in ("functional", "nested", "nested_subclassed") and model.named:
        actions = tuple(
            dataclasses.replace(each, from_larger=dice.chance(0.5))
            if isinstance(each, Move) and each.way == "checkpoint"
            else each
            for each in actions
        )
    if not optimizer.shared and dice.chance(0.3):
        rule = dataclasses.replace(optimizer.rule, name=dice.choice(RARER_RULES))
        optimizer = dataclasses.replace(optimizer, rule=rule)
    tables = tuple(_perhaps_following(dice, each, optimizer, explicit, actions) for each in tables)
    actions = tuple(_with_changes(dice, action, optimizer) for action in actions)
    features = tuple(_with_bags(dice, each, tables[each.table], model) for each in model.features)
    if not model.collection:
        tables = tuple(dataclasses.replace(table, half=dice.chance(0.15)) for table in tables)
    model = dataclasses.replace(model, tables=tables, features=features)
    return Program(seed, model, optimizer, explicit, actions)


def _with_bags(dice, feature, table, model):
    if model.is_sequential or table.combiner is None:
        return feature
    takes_weights = table.combiner != "max" and not table.subclassed
    return dataclasses.replace(
        feature, ragged=dice.chance(0.35), weighted=takes_weights and dice.chance(0.4)
    )


def _perhaps_following(dice, table, optimizer, explicit, actions):
    # The twin's matrix then needs the model's optimizer, and the table that optimizer's own rule.
    is_stock = not (explicit or optimizer.ema or optimizer.wrapper == "subclass")
    fits = table.combiner != "max" or optimizer.rule.name in SPARSE_RULES
    if not (is_stock and fits and dice.chance(0.6)):
        return table
    # Weights from before a key had a row take its state away too, and a matrix keeps its slots.
    rewinds = any(isinstance(each, Rewind) and each.way in SNAPSHOT_WAYS for each in actions)
    if rewinds and table.rows < len(KEYS["small"]) and optimizer.rule.name != "sgd":
        return table
    # Inside a loss scale, Keras does not save Nadam's product of momenta. A table computes its own.
    if optimizer.rule.name == "nadam" and optimizer.wrapper == "loss_scale":
        return table
    own = {"clipping": None, "follows_rate": False, "no_decay": False}
    return dataclasses.replace(table, follows=True, rule=optimizer.rule, **own)


def _with_changes(dice, action, optimizer):
    if not isinstance(action, Train):
        return action
    has_rate = optimizer.wrapper in (None, "loss_scale") and not optimizer.rule.schedule
    return dataclasses.replace(
        action,
        clips_by_hand=action.loop in TAPE_LOOPS and dice.chance(0.3),
        halves_rate=action.loop == "fit" and has_rate and not optimizer.shared and dice.chance(0.7),
    )


def _with_options(dice, table, model, optimizer):
    # The twin knows a touched row by its gradient, which is zero under a mask or a lost maximum.
    mask_zero = table.padding and dice.chance(0.4)
    has_gradients = table.combiner != "max" and not mask_zero
    # MultiOptimizer gives some tables to an optimizer that has no limit.
    shares = optimizer.clip and optimizer.wrapper != "multi"
    clipping = (
        "global_clipnorm"
        if shares and dice.chance(0.7)
        else dice.choice((None, None, *CLIPPINGS[:2]))
    )
    return dataclasses.replace(
        table,
        clipping=None if optimizer.shared else clipping,
        follows_rate=not optimizer.shared and dice.chance(0.25),
        penalty=has_gradients and dice.chance(0.3),
        constraint=dice.choice(CONSTRAINTS) if has_gradients and dice.chance(0.25) else None,
        mask_zero=mask_zero,
        pooled_by_call=not (model.is_sequential or table.subclassed) and dice.chance(0.3),
        keep_strings=model.keys == "strings" and dice.chance(0.7),
        warm=table.rows > 0 and dice.chance(0.2),
    )


def _rule(dice, names):
    return Rule(dice.choice(names), dice.choice((0.05, 0.1, 0.2)), dice.chance(0.35))


def _optimizer(dice, explicit):
    wrapper = None
    if dice.chance(0.55):
        wrapper = dice.choice((*KNOWN_WRAPPERS, "loss_scale") * 4 + FOREIGN_WRAPPERS)
    # MultiOptimizer wants a gradient for each variable, and an explicit loop keeps some back.
    if explicit and wrapper == "multi":
        wrapper = None
    # A table takes only Keras's own classes, with none of the options below.
    if wrapper in (None, "loss_scale", "multi") and dice.chance(0.25):
        return Optimizer(_rule(dice, TABLE_RULES), True, wrapper)
    return Optimizer(
        _rule(dice, MODEL_RULES),
        wrapper=wrapper,
        accumulation=dice.choice((None, None, 2, 3)),
        loss_scale_factor=64.0 if wrapper != "loss_scale" and dice.chance(0.3) else None,
        clip=dice.chance(0.12),
        ema=wrapper is None and dice.chance(0.08),
    )


def _table(dice, place, keys, optimizer, pooled):
    rule = optimizer.rule if optimizer.shared else _rule(dice, TABLE_RULES)
    # Rows that lose a maximum get a zero gradient, and rows that start equal would tie.
    combiners = COMBINERS if rule.name in SPARSE_RULES else COMBINERS[:-1]
    combiner = dice.choice(combiners) if pooled or dice.chance(0.55) else None
    return Table(
        name=("users", "items", "tags")[place],
        rule=rule,
        initial=(0.25, -0.5, 0.375)[place],
        default=(0.0, 0.125, 0.75)[place],
        rows=len(KEYS[keys]) if combiner == "max" else dice.choice((0, 2, 2, 5)),
        combiner=combiner,
        padding=keys != "strings" and dice.chance(0.35),
        untrainable=dice.chance(0.1),
        ssd=dice.chance(0.2),
        subclassed=dice.chance(0.2),
        no_decay=rule.name in DECAYING_RULES and dice.chance(0.5),
    )


def _model(dice, optimizer):
    form = dice.choice(("functional", "functional", "subclassed", *FORMS))
    keys = dice.choice(("small", "small", "big", "big", "big", "strings"))
    dim, named = dice.choice((1, 2, 3)), dice.chance(0.8)
    if form in ("sequential", "no_input"):
        table = _table(dice, 0, keys, optimizer, pooled=False)
        return Model(form, keys, dim, (table,), (Feature("a", 0),), named=named)
    collection = dice.choice((None, None, "dict", "concatenated"))
    count = dice.choice((1, 2, 2, 2, 3))
    tables = [_table(dice, i, keys, optimizer, collection == "concatenated") for i in range(count)]
    places = [*range(count), *([dice.randrange(count)] if dice.chance(0.35) else [])]
    features = [
        Feature("abcd"[i], place, keys != "strings" and dice.chance(0.1))
        for i, place in enumerate(places)
    ]
    return Model(form, keys, dim, tuple(tables), tuple(features), collection, named)


def _train(dice, optimizer, explicit):
    loop = dice.choice(EXPLICIT_LOOPS if explicit else ("fit", *KERAS_LOOPS, *TAPE_LOOPS))
    # Often not a whole number of accumulations, so that the next action meets an unfinished one.
    steps = (optimizer.accumulation or 1) + dice.choice((0, 1, 1, 2))
    overflow = optimizer.wrapper == "loss_scale" and not explicit and dice.chance(0.3)
    graph = dice.chance(0.4)
    return Train(
        loop,
        steps + overflow,
        graph,
        training=True if loop in KERAS_LOOPS or dice.chance(0.5) else None,
        steps_per_execution=2 if loop == "fit" and graph and dice.chance(0.4) else 1,
        overflow=overflow,
    )


def _ways(model, optimizer):
    ways = [way for way in WAYS if way not in ("legacy_h5", *ARRAY_WAYS)] * 3
    ways += ["legacy_h5", *ARRAY_WAYS, *FILE_WAYS * 3, "checkpoint", "keras"]
    # Keras saves no exclusions, and takes none once it has built the optimizer that it loaded.
    if optimizer.shared and any(table.no_decay for table in model.tables):
        ways = [way for way in ways if way not in WHOLE_MODEL_WAYS]
    # A state tree goes by the paths of variables, and Keras numbers those of unnamed layers.
    if not model.named:
        ways = [way for way in ways if "state_tree" not in way]
    return ways


def _actions(dice, model, optimizer, explicit):
    def train():
        return _train(dice, optimizer, explicit)

    actions = [train()] if dice.chance(0.9) else []
    for _ in range(dice.choice((1, 1, 2))):
        kind, way = dice.random(), dice.choice(_ways(model, optimizer))
        # Under a shared schedule, weights that go back in time would leave two counts to read.
        rewinds = FILE_WAYS + (() if optimizer.shared else SNAPSHOT_WAYS)
        # TensorFlow saves nothing of the optimizers in a MultiOptimizer, so the twin's slots would
        # not go back with its weights, as a table's do.
        if optimizer.wrapper == "multi" and any(table.follows for table in model.tables):
            rewinds = tuple(each for each in rewinds if each != "tf_checkpoint")
        if kind < 0.17:
            actions.append(Toggle(dice.randrange(len(model.tables))))
        elif kind < 0.35 and way in rewinds:
            actions.append(Rewind(way, train()))
        else:
            if way == "checkpoint" and actions and dice.chance(0.7):
                actions.insert(-1, Checkpoint())
            reorder = way in FILE_WAYS and model.named and not model.is_sequential
            actions.append(Move(way, reorder and dice.chance(0.5)))
        # Only further steps show whether the optimizer's state came along.
        if dice.chance(0.8):
            actions.append(train())
    if dice.chance(0.25):
        actions.insert(dice.randint(1, len(actions)), Export(dice.choice(EXPORTS)))
    return tuple(actions)


def model_from_dict(fields):
    """The inverse of `dataclasses.asdict`."""
    tables = tuple(table_from_dict(table) for table in fields["tables"])
    features = tuple(Feature(**feature) for feature in fields["features"])
    return Model(**{**fields, "tables": tables, "features": features})


def table_from_dict(fields):
    return Table(**{**fields, "rule": Rule(**fields["rule"])})
