"""Which sizes a task allows, and the allowed ones nearest to a wish."""

import ast
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kforge_toolchain.task.dims import FormulaError, evaluate, names_in, parse
from kforge_toolchain.task.model import Sizes, Task, Tensor

MAX_SIZE = 2**31 - 1
_STEPS = 150  # partial shapes that are extended, for each order of the dimensions
_WINDOW = 6  # sizes tried on either side of a promising one


def is_valid(task: Task, sizes: Sizes) -> bool:
    """Whether a kernel for this task must be right at these sizes."""
    if not all(1 <= sizes.get(name, 0) <= MAX_SIZE for name in task.dimensions):
        return False
    return all(_value(rule.text, sizes) for rule in _rules(task))


def fit_shape(task: Task, wanted: Sizes) -> dict[str, int] | None:
    """The valid shape nearest to `wanted`, by ratios, that a bounded search finds.

    A dimension that the task fixes gets its size however far that is, so the result may be much larger than the wish.
    """
    sizes = {name: min(max(int(wanted[name]), 1), MAX_SIZE) for name in task.dimensions}
    for names, rules in _groups(_rules(task)):
        if not all(_value(rule.text, sizes) for rule in rules):
            found = _Search(rules, {name: sizes[name] for name in names}, list(task.shapes.values())).run()
            if found is None:
                return None
            sizes.update(found)
    return sizes


def range_conditions(tensor: Tensor) -> list[str]:
    """That an integer range is not empty, and lies inside its type."""
    if tensor.range is None:
        return []
    (low, high), (least, most) = tensor.range, tensor.dtype.span
    return [f"({low}) < ({high})", f"({low}) >= {least}", f"({high}) <= {most}"]


@dataclass(frozen=True)
class _Rule:
    """A condition. Its truth may change where one of `gaps` passes zero, and repeats with `moduli`.

    An `exact` rule is an equation that leaves one size for its last dimension.
    """

    text: str
    names: frozenset[str]
    gaps: tuple[str, ...]
    moduli: tuple[str, ...]
    exact: bool


def _rules(task: Task) -> list[_Rule]:
    axes = [f"({axis}) >= 1" for tensor in task.tensors for axis in tensor.shape if not axis.isidentifier()]
    ranges = [condition for tensor in task.inputs for condition in range_conditions(tensor)]
    return [rule for text in dict.fromkeys([*task.constraints, *axes, *ranges]) for rule in _split(text)]


@functools.lru_cache(maxsize=4096)
def _split(text: str) -> tuple[_Rule, ...]:
    tree = parse(text)
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        return tuple(rule for term in tree.values for rule in _split(ast.unparse(term)))
    gaps, moduli = [], []
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            for left, right in itertools.pairwise([node.left, *node.comparators]):
                gaps += [f"({ast.unparse(left)}) - ({ast.unparse(each)})" for each in getattr(right, "elts", [right])]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.FloorDiv):
            moduli.append(ast.unparse(node.right))
    equation = isinstance(tree, ast.Compare) and [type(op) for op in tree.ops] == [ast.Eq]
    exact = equation and not any(isinstance(n, ast.Mod | ast.FloorDiv | ast.BitAnd | ast.Call) for n in ast.walk(tree))
    return (_Rule(text, frozenset(names_in(text)), tuple(gaps), tuple(moduli), exact),)


def _groups(rules: Iterable[_Rule]) -> list[tuple[list[str], list[_Rule]]]:
    """Rules that share no dimension are solved apart."""
    groups: list[tuple[frozenset[str], list[_Rule]]] = []
    for rule in rules:
        joined = [group for group in groups if group[0] & rule.names]
        groups = [group for group in groups if not group[0] & rule.names]
        names = rule.names.union(*(group[0] for group in joined))
        groups.append((names, [*(each for group in joined for each in group[1]), rule]))
    return [(sorted(names), members) for names, members in groups]


def _value(text: str, sizes: Sizes) -> int | None:
    try:
        return evaluate(text, sizes)
    except FormulaError:
        return None


def _crossing(gap: str, name: str, chosen: Sizes) -> int | None:
    """The least size at which `gap` has reached or passed zero."""
    return _bisect(gap, name, tuple((each, chosen[each]) for each in names_in(gap) if each != name))


@functools.lru_cache(maxsize=4096)
def _bisect(gap: str, name: str, others: tuple[tuple[str, int], ...]) -> int | None:
    low, high, chosen = 0, MAX_SIZE, dict(others)
    first = _value(gap, {**chosen, name: 1})

    def passed(size: int) -> bool:
        value = _value(gap, {**chosen, name: size})
        return value is None or first is None or value * first <= 0

    if not passed(high):
        return None
    while high - low > 1:
        middle = max(math.isqrt(low * high), low + 1) if high > 4 * low else (low + high) // 2
        low, high = (low, middle) if passed(middle) else (middle, high)
    return high


class _Search:
    """Branch and bound over a few promising sizes of each dimension. The timed shapes give the first bound."""

    def __init__(self, rules: list[_Rule], wanted: dict[str, int], timed: list[dict[str, int]]) -> None:
        self.rules, self.wanted, self.timed = rules, wanted, timed
        self.best: dict[str, int] | None = None
        self.bound = math.inf
        self.steps = 0

    def run(self) -> dict[str, int] | None:
        for shape in self.timed:
            cost = sum(self._cost(name, shape[name]) for name in self.wanted)
            if cost < self.bound and all(_value(rule.text, shape) for rule in self.rules):
                self.best, self.bound = {name: shape[name] for name in self.wanted}, cost
        for order in self._orders():
            self.steps = _STEPS
            self._extend(order, {}, 0.0)
        return self.best

    def _orders(self) -> Iterator[list[str]]:
        """Factors before their products first; then each dimension gets a turn at following from the others."""
        names = sorted(self.wanted, key=lambda name: self.timed[0][name])
        for last in names[::-1][:6]:
            yield [*(name for name in names if name != last), last]

    def _cost(self, name: str, size: int) -> float:
        return math.log(size / self.wanted[name]) ** 2

    def _extend(self, order: list[str], chosen: dict[str, int], cost: float) -> None:
        if not order:
            self.best, self.bound = chosen, cost
            return
        self.steps -= 1
        name, *rest = order
        ready = [rule for rule in self.rules if name in rule.names and rule.names <= {name, *chosen}]
        for extra, size in sorted((self._cost(name, size), size) for size in self._candidates(name, chosen, ready)):
            if cost + extra >= self.bound or (rest and self.steps <= 0):
                return
            sizes = {**chosen, name: size}
            if all(_value(rule.text, sizes) for rule in ready):
                self._extend(rest, sizes, cost + extra)

    def _candidates(self, name: str, chosen: Sizes, ready: list[_Rule]) -> set[int]:
        if exact := next((rule for rule in ready if rule.exact), None):
            only = _crossing(exact.gaps[0], name, chosen)
            return {only} if only else set()
        timed = {shape[name] for shape in self.timed}
        edges = (_crossing(gap, name, chosen) for rule in ready for gap in rule.gaps if "%" not in gap)
        anchors = {self.wanted[name], *filter(None, edges)}
        moduli = {abs(_value(text, chosen) or 1) for rule in ready for text in rule.moduli}
        sizes = {*timed, *(2**power for power in range(31))}
        for anchor in anchors:
            sizes.update(range(anchor - _WINDOW, anchor + _WINDOW + 1))
            # A timed size has the right remainder, whatever the rule adds before it divides.
            for step, valid in itertools.product({*moduli, math.lcm(*moduli)}, {0, *timed}):
                below = anchor - (anchor - valid) % step
                sizes.update(range(below - 2 * step, below + 4 * step, step))
        return {size for size in sizes if 1 <= size <= MAX_SIZE}
