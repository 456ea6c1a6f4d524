"""Pairs a model's parts with those of a file, by what identifies them and never by chance.

docs/saving.md states the rules for users.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

Clues = dict[str, list[str]]


@dataclasses.dataclass(frozen=True)
class Part:
    """A dense variable, a table or a lookup layer.

    Attributes:
        name: For a table, the name that the user gave it, or "". For any other part, the names of
            the named layers that hold it and then its own, joined by "/".
        clues: What else identifies it, each sorted: its "feature"s in collections, the named
            "tower"s that hold a table, the "attribute"s that lead to it in subclassed layers, the
            named "input"s and layers that feed it, and the named "output"s that it feeds.
        shape: The shape of a variable, or of one row of a table.
        title: What to call it in a message.
    """

    name: str
    clues: Clues
    shape: list[int]
    title: str
    is_table: bool = False


_Parts = Mapping[int, Part]


def match(
    own: Sequence[Part], saved: Sequence[Part], without_numbers: Callable[[str], str] = str
) -> dict[int, int]:
    """Maps the index of each part of `own` to its index in `saved`, if the match is certain.

    The parts must all be of one kind, such as tables. Two parts get the same index if they were one
    shared layer. A part that is matched by its name or its order may have another shape.
    `without_numbers` takes Keras's counters out of a name.
    """
    own, saved = ([_with_plain_clues(p, without_numbers) for p in side] for side in (own, saved))
    counts = [collections.Counter(without_numbers(p.name) for p in side) for side in (own, saved)]

    def label(part: Part) -> tuple[str, ...]:
        """Returns the names that group a part. They are empty for a wholly unnamed table."""
        name = without_numbers(part.name)
        if not part.is_table or (name and max(count[name] for count in counts) == 1):
            return (name,)
        strong = [f"{kind} {x}" for kind in ("feature", "tower") for x in part.clues.get(kind, ())]
        return (*filter(None, [name]), *strong)

    pairs: dict[int, int] = {}
    for ours, theirs in _grouped(dict(enumerate(own)), dict(enumerate(saved)), label):
        first = next(iter(ours.values()))
        pairs |= _among_alike(
            ours, theirs, bool(label(first)) if first.is_table else _holders(first) != []
        )
    return pairs | _by_evidence(own, saved, pairs)


def _with_plain_clues(part: Part, without_numbers: Callable[[str], str]) -> Part:
    """Takes Keras's counters out of the clues that are layer names. No other clue has any."""
    named = {kind: part.clues[kind] for kind in ("input", "tower", "output") if kind in part.clues}
    plain = {kind: sorted(set(map(without_numbers, names))) for kind, names in named.items()}
    return dataclasses.replace(part, clues=part.clues | plain)


def _grouped(own: _Parts, saved: _Parts, key: Callable[[Part], Hashable]) -> list[list[_Parts]]:
    """Groups both sides by `key`, and returns the groups that have parts on both sides."""
    groups: dict[Hashable, list[dict[int, Part]]] = collections.defaultdict(lambda: [{}, {}])
    for side, parts in enumerate((own, saved)):
        for place, part in parts.items():
            groups[key(part)][side][place] = part
    return [[*sides] for sides in groups.values() if all(sides)]


def _among_alike(own: _Parts, saved: _Parts, is_named: bool) -> dict[int, int]:
    """Matches parts that have the same name, by their clues and then by their order."""
    as_many = len(own) == len(saved)
    if is_named and as_many and len(own) == 1:
        return dict(zip(own, saved, strict=True))
    ours, theirs = _pooled(own.values()), _pooled(saved.values())
    kinds = ours.keys() & theirs.keys()
    if is_named and as_many:
        # Ignores a kind of clue, such as the input, that has changed for every part in one named
        # layer. Such a change does not mean that any part has moved.
        kinds = {kind for kind in kinds if _meet(kind, ours[kind], theirs[kind])}
    by_number = sorted(p.name for p in own.values()) == sorted(p.name for p in saved.values())

    def key(part: Part) -> Hashable:
        return part.name * by_number, *(tuple(part.clues.get(kind, ())) for kind in kinds)

    pairs: dict[int, int] = {}
    for mine, same in _grouped(own, saved, key):
        if len(mine) == len(same):
            pairs.update(zip(mine, same, strict=True))
    # A dense layer is still the same one when its model gains or loses an input.
    taken, own_apart, saved_apart = set(pairs.values()), _apart(own), _apart(saved)
    for i, n in zip(own, saved, strict=True) if as_many else ():
        renumbered = by_number and own[i].name != saved[n].name
        if own[i].is_table or i in pairs or n in taken or renumbered:
            continue
        sides = (own[i], saved[n]), (own_apart[i], saved_apart[n])
        if not any(_conflict(a, b, kinds) for a, b in sides):
            pairs[i] = n
    return pairs


def _apart(alike: _Parts) -> _Parts:
    """Returns the parts, each without the clues that all of them share."""
    counts = collections.Counter(
        (kind, name)
        for part in alike.values()
        for kind, names in part.clues.items()
        for name in names
    )

    def rare(part: Part) -> Clues:
        kept = {
            k: [x for x in names if counts[k, x] < len(alike)] for k, names in part.clues.items()
        }
        return {kind: names for kind, names in kept.items() if names}

    return {place: dataclasses.replace(part, clues=rare(part)) for place, part in alike.items()}


def _by_evidence(
    own: Sequence[Part], saved: Sequence[Part], pairs: dict[int, int]
) -> dict[int, int]:
    """Matches the parts that have gained or lost a feature, a name or an enclosing layer.

    Such a part is matched only if exactly one saved part fits it.
    """
    found = {}
    for i in (i for i in range(len(own)) if i not in pairs):
        fitting = [n for n, part in enumerate(saved) if _may_be(own[i], part)]
        if len(fitting) == 1 and (_has_evidence(own[i], saved[fitting[0]]) or _is_sole(own, saved)):
            found[i] = fitting[0]
    takers = collections.defaultdict(list)
    for i, n in (pairs | found).items():
        takers[n].append(own[i])
    return {
        i: n
        for i, n in found.items()
        if all(_conflict(a, b) for a, b in itertools.combinations(takers[n], 2))
    }


def _is_sole(own: Sequence[Part], saved: Sequence[Part]) -> bool:
    """Returns whether each side has exactly one table, and the user named neither."""
    return len(own) == len(saved) == 1 and own[0].is_table and not (own[0].name or saved[0].name)


def _holders(part: Part) -> list[str]:
    return part.name.split("/")[:-1]


def _may_be(own: Part, saved: Part) -> bool:
    if own.shape != saved.shape or _conflict(own, saved):
        return False
    if own.is_table:
        return own.name == saved.name or not (own.name and saved.name)
    # A name leaves out any layer that holds the whole model. So when a model gets a new head, the
    # names of its old parts gain a prefix.
    return _ends_with(own.name, saved.name) or (
        _holders(own) != [] and _ends_with(saved.name, own.name)
    )


def _has_evidence(own: Part, saved: Part) -> bool:
    if not own.is_table and _holders(own) and _holders(saved):
        return True
    return any(_meet(k, own.clues[k], saved.clues[k]) for k in own.clues.keys() & saved.clues)


def _conflict(a: Part, b: Part, kinds: Iterable[str] | None = None) -> bool:
    """Returns whether a kind of clue that both parts have shows that they are different."""
    shared = a.clues.keys() & b.clues.keys() & set(a.clues if kinds is None else kinds)
    if "feature" in shared:
        shared &= {"feature", "tower"}
    return not all(_meet(kind, a.clues[kind], b.clues[kind]) for kind in shared)


def _meet(kind: str, ours: Iterable[str], theirs: Iterable[str]) -> bool:
    if kind != "attribute":
        return not set(ours).isdisjoint(theirs)
    return any(_ends_with(a, b) or _ends_with(b, a) for a, b in itertools.product(ours, theirs))


def _ends_with(path: str, end: str) -> bool:
    return f"/{path}".endswith(f"/{end}")


def _pooled(parts: Iterable[Part]) -> dict[str, set[str]]:
    pooled = collections.defaultdict(set)
    for part in parts:
        for kind, clues in part.clues.items():
            pooled[kind].update(clues)
    return pooled


def listed(parts: Sequence[Part]) -> str:
    more = f" and {len(parts) - 6} more" if len(parts) > 6 else ""
    return (", ".join(part.title for part in parts[:6]) or "none") + more
