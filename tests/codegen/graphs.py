"""Hypothesis strategies for tasks with random op graphs, and for ragged shapes.

Every operation keeps values near 1 and is continuous in computed values, so one tolerance serves all graphs.
"""

import re

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from ir.references import make_task

DIMENSIONS = "MNK"
_UNARY = ("np.tanh({})", "np.maximum({}, 0)", "np.abs({}) - 1", "erf({})", "np.clip({}, -1, 0.5)", "np.exp(-{}**2)")
_BINARY = ("({} + {}) / 2", "np.tanh({}) * {}", "np.minimum({}, {})", "{} / (1 + {}**2)", "{1} * ({0} > 0)")
_REDUCTIONS = ("{}.mean({})", "{}.max({}) / 2", "np.min({}, {}) / 2", "np.tanh({}).var({})")
# Each keeps the shape of the matrix {0}, which is {1} by {2}, at any size.
_WINDOWS = "np.lib.stride_tricks.sliding_window_view"
_VIEWS = (
    "np.pad({0}, [(0, 0), (1, 0)])[:, :-1]",
    "np.pad({0}, [(2, 1), (8, 0)], constant_values=0.5)[3:, :{2}]",
    "np.pad({0}, 1, 'edge')[:-2, 2:]",
    "{0}[::-1] / 2 + np.flip({0}, 1) / 2",
    "np.roll({0}, (1, -3), (0, 1))",
    "{0}.T.reshape({1}, {2})",
    "np.tanh({0}.reshape(-1)).reshape({1}, {2})",
    "np.repeat({0}, 2, axis=1)[:, :{2}]",
    "np.tile({0}, (2, 1))[1::2]",
    "np.concatenate([{0}, -{0}], axis=1)[:, ::-2]",
    _WINDOWS + "(np.pad({0}, [(0, 0), (1, 1)]), 3, axis=1).mean(-1)",
    _WINDOWS + "(np.pad({0}, [(1, 0), (0, 1)]), (2, 2)).max((2, 3)) / 2",
)

sizes = st.sampled_from([1, 2, 7, 8, 10, 16, 33, 64, 72, 131, 264])
shapes = st.fixed_dictionaries(dict.fromkeys(DIMENSIONS, sizes))


def examples(count):
    """For examples that take seconds each, so that none is shrunk."""
    return settings(
        max_examples=count, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=[*HealthCheck]
    )


class _Writer:
    """Each value is a name with a string of axes, such as "MK"."""

    def __init__(self, draw):
        self.draw, self.inputs, self.values, self.lines = draw, {}, {}, []

    def pick(self, options):
        return self.draw(st.sampled_from(list(options)))

    def new_input(self, axes):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = axes[::-1] if self.draw(st.booleans()) else axes
        return name if self.inputs[name] == axes else f"{name}.T"

    def operand(self, axes):
        """A recent value that has these axes, as it is or transposed, or else a new input."""
        known = [*reversed(self.values.items()), *self.inputs.items()]
        options = [name + suffix for name, own in known for suffix, way in (("", 1), (".T", -1)) if own[::way] == axes]
        return self.pick([*options[:3], None]) or self.new_input(axes)

    def add(self):
        last = next(reversed(self.values.values()), "")
        rows, columns = last if len(last) == 2 else (self.pick(DIMENSIONS), self.pick(DIMENSIONS))
        matrix, axes = self.operand(rows + columns), rows + columns
        match self.pick(["gemm", "view", "binary", "reduction", "unary", "normalise", "vector", "view"]):
            case "gemm":
                axes = rows + self.pick(DIMENSIONS)
                text = f"np.tanh({matrix} @ {self.operand(columns + axes[1])} / {columns})"
            case "view":
                text = self.pick(_VIEWS).format(matrix, rows, columns)
            case "unary":
                text = self.pick(_UNARY).format(matrix)
            case "binary":
                pattern, part = self.pick(_BINARY), self.pick([axes, columns, rows])
                other = self.new_input(part) if ">" in pattern else self.operand(part)
                text = pattern.format(other if part in (axes, columns) else f"{other}[:, None]", matrix)
            case "reduction":
                axis, axes = self.pick([(0, columns), (1, rows), (None, "")])
                text = self.pick(_REDUCTIONS).format(matrix, f"axis={axis}")
            case "normalise":
                reduced = self.pick(_REDUCTIONS).format(matrix, f"axis={self.pick([1, 0])}, keepdims=True")
                text = f"{matrix} - {reduced}"
            case "vector":
                axes, text = rows, f"{matrix} @ {self.operand(columns)} / {columns}"
        name = f"v{len(self.values)}"
        self.lines.append(f"{name} = {text}")
        self.values[name] = axes


@st.composite
def tasks(draw):
    writer = _Writer(draw)
    for _ in range(draw(st.integers(3, 7))):
        writer.add()
    unread = [name for name in writer.values if sum(line.count(name) for line in writer.lines) == 1]
    outputs = {name: writer.values[name] for name in [*unread, writer.pick(writer.values)]}

    def declare(tensors):
        return " ".join(f"{name}[{','.join(axes)}]" for name, axes in tensors.items())

    dtype = writer.pick(["float16", "float32", "bfloat16"])
    return make_task(declare(writer.inputs), declare(outputs), "\n".join(writer.lines), dtype, {"main": draw(shapes)})


_ALONG_ROWS = (
    "{v} - {reduced}",
    "{v} / (1 + np.abs({reduced}))",
    "np.exp({v} - {v}.max(axis=1, keepdims=True)) / np.exp({v} - {v}.max(axis=1, keepdims=True)).mean(1)[:, None] / 4",
    "np.tanh({v}) * np.tanh({v}).mean(axis=1, keepdims=True)",
)
_BY_INDEX = (
    "({v} + table[ids]) / 2",
    "({v} - t.T) / 2",
    "({v} - {v}[np.arange(M), ids % N][:, None]) / 2",
    "np.where(np.arange(N) <= ids[:, None] * 5, {v}, 0.5)",
    "{v} - (np.arange(N) == ids[:, None] % N)",
)
_ROW_INPUTS = {"x": "x[M,N]", "y": "y[M,N]", "z": "z[M,N]:float32", "q": "q[M,N]:int8", "t": "t[N,M]", "w": "w[N]"}
_ROW_INPUTS |= {"s": "s[M]:float32", "ids": "ids[M]:int32", "table": "table[M+2,N]"}


@st.composite
def row_tasks(draw, shapes):
    """Graphs that one row kernel can take: a chain of matrices, with results for each row and column on the way."""

    def pick(options):
        return draw(st.sampled_from(options))

    lines, outputs = ["v0 = x"], []
    kinds = draw(st.permutations(["rows", "binary", "index", pick(["rows", "unary"]), pick(["binary", "index"])]))
    for at, kind in enumerate(kinds):
        last = f"v{at}"
        patterns = {
            "rows": pick(_ALONG_ROWS).format(v=last, reduced=pick(_REDUCTIONS).format(last, "axis=1, keepdims=True")),
            "unary": pick(_UNARY).format(last),
            "binary": pick(_BINARY).format(pick(["w", "y", "z", "(q / 2)", "s[:, None]"]), last),
            "index": pick(_BY_INDEX).format(v=last),
        }
        lines.append(f"v{at + 1} = {patterns[kind]}")
    for name, axis in [("by_row", 1), *[("first", 0), ("second", 0)][: pick([0, 1, 2])]]:
        lines.append(f"{name} = " + pick(_REDUCTIONS[:3]).format(f"v{pick(range(len(kinds) + 1))}", f"axis={axis}"))
        outputs.append(f"{name}[{'NM'[axis]}]")
    reference = "\n".join(lines)
    inputs = " ".join(text for name, text in _ROW_INPUTS.items() if re.search(rf"\b{name}\b", reference))
    dtype = pick(["bfloat16", "float32", "float16"])
    return make_task(inputs, " ".join([f"v{len(kinds)}[M,N]", *outputs]), reference, dtype, shapes)


_STATISTICS = (
    *(each.format("{v}", "axis=1") for each in _REDUCTIONS),
    "{v}[np.arange(M), ids % N]",
    "np.log(np.exp({v} - {v}.max(1)[:, None]).mean(1))",
    "(({v} - {v}.max(1)[:, None]) * w).mean(1)",
)
_AFTER_SOFTMAX = {
    "along[M,K]": "p @ b",
    "across[N,K]": "p.T @ a / M",
    "turned[K,N]": "a.T @ p / M",
    "sums[N]": "p.mean(0)",
}


@st.composite
def logit_tasks(draw, shapes, has_softmax):
    """A GEMM, elementwise work and statistics of its rows. A softmax goes on into other GEMMs, and nothing wide out."""

    def pick(options):
        return draw(st.sampled_from(list(options)))

    lines, outputs = ["v0 = a @ b.T / np.sqrt(K)"], []
    for at in range(3):
        other = pick(["w", "y", "z", "(q / 2)", "s[:, None]"])
        forms = [pick(_UNARY).format("{v}"), pick(_BINARY).format(other, "{v}"), pick(_BY_INDEX[:2] + _BY_INDEX[3:])]
        lines.append(f"v{at + 1} = " + pick(forms).format(v=f"v{at}"))
    for at, form in enumerate([*draw(st.permutations(_STATISTICS))[:2], "{v}.mean(1)"]):
        lines.append(f"by_row{at} = " + form.format(v=f"v{pick(range(4))}"))
        outputs.append(f"by_row{at}[M]")
    if has_softmax:
        lines += ["e = np.exp(v3 - v3.max(1)[:, None])", "p = e / e.sum(1)[:, None] * 4"]
        for name in draw(st.permutations(list(_AFTER_SOFTMAX)))[:2]:
            lines.append(f"{name.partition('[')[0]} = {_AFTER_SOFTMAX[name]}")
            outputs.append(name + pick(["", ":float32"]))
    reference = "\n".join(lines)
    inputs = [text for name, text in _ROW_INPUTS.items() if re.search(rf"\b{name}\b", reference)]
    dtype = pick(["bfloat16", "float32", "float16"])
    return make_task(" ".join(["a[M,K] b[N,K]", *inputs]), " ".join(outputs), reference, dtype, shapes)


# Each takes a matrix {v}, which is M by K, to another. {w} and {u} are K by K, {down} is K by R, and {up} R by K.
_LAYERS = (
    "{v} @ {w}",
    "{v} @ {w} + {factor} * ({v} @ {down} @ {up})",
    "({v} @ {down} @ {up}) / 4 + ({v} @ {w} + c)",
    "({factor} * {v}) @ {w} - ({v} @ (-{u} * c))",
    "({v} / np.sqrt(({v} * {v}).mean(1, keepdims=True) + 0.1)) @ {w}",
    "r + {v} @ {w} + x @ {u}",
    "({v} @ {w}) * np.tanh({v} @ {u})",
    "({v} @ {w})[::-1] + np.roll({v} @ {u}, 1, 0)",
    "r + ({v} @ {w}) * (keep > 0) / 0.9",
)
_AFTER = ("np.tanh({v})", "np.clip({v} + c, 0, 1)", "np.tanh({v} - {v}.mean(1, keepdims=True))")
_LAYER_INPUTS = {"x": "M,K]", "r": "M,K]:float32", "keep": "M,K]:int8", "c": "K]", "s": "M]:float32"}


@st.composite
def layer_tasks(draw):
    """Layers round GEMMs: adapters, factors, norms, sums, gates and masks, with weights of either layout."""
    inputs, lines = {}, ["v0 = x"]

    def pick(options):
        return draw(st.sampled_from(options))

    def weights(name, axes, used):
        is_turned = draw(st.booleans())
        inputs.update({name: f"{','.join(axes[::-1] if is_turned else axes)}]"} if used else {})
        return name + ".T" * is_turned

    depth, is_plain = draw(st.integers(1, 4)), draw(st.booleans())
    for at in range(depth):
        layer, after = pick(_LAYERS), pick(_AFTER[: 2 if is_plain else 3])
        own = {"w": "KK", "u": "KK", "down": "KR", "up": "RK"}
        own = {name: weights(f"{name}{at}", axes, f"{{{name}}}" in layer) for name, axes in own.items()}
        lines.append(f"z{at} = " + layer.format(v=f"v{at}", factor=pick(["2", "-0.5", "s[:, None]"]), **own))
        lines.append(f"v{at + 1} = " + after.format(v=f"(z{at} / K)"))
    reference = "\n".join(lines)
    inputs |= {name: form for name, form in _LAYER_INPUTS.items() if re.search(rf"\b{name}\b", reference)}
    kept = {depth, *(at for at in range(1, depth) if draw(st.booleans()))}
    outputs = " ".join(f"v{at}[M,K]" + pick(["", "", ":float32"]) for at in sorted(kept))
    shape = {"M": pick([70, 131, 264]), "K": pick([32, 40, 72]), "R": pick([3, 8])}
    declared = " ".join(f"{name}[{form}" for name, form in inputs.items())
    dtype = pick(["bfloat16", "float16", "float32"])
    task = make_task(declared, outputs, reference, dtype, {"main": shape})
    return task.model_copy(update={"allow": ("tf32",) * (dtype == "float32")})
