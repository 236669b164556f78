"""The elementwise operators. One entry says all that the compiler knows of one, so a new one is added here alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kforge.compiler.ir.derivatives import Partials, Point
    from kforge.compiler.ir.views import View


class Types(Enum):
    """What an operator's operands are promoted to, and what it gives."""

    FLOAT = auto()
    NUMBER = auto()  # integers, unless an operand is a float
    COMPARISON = auto()  # as NUMBER, and gives booleans
    FLOAT_TEST = auto()  # as FLOAT, and gives booleans
    LOGICAL = auto()
    BITS = auto()  # integers only
    INTERNAL = auto()  # no function of NumPy's: the compiler gives it its types


@dataclass(frozen=True)
class Operator:
    """`name` is NumPy's or SciPy's. A form is a symbol of its language, or a pattern with `{}` for each operand."""

    name: str
    cpp: str = ""
    # One for each operand, from the operands `d.a` and `d.b` and the result `d.y`. Without a rule there is no gradient.
    derivative: "Callable[[Point], Partials] | None" = None
    arity: int = 1
    types: Types = Types.FLOAT
    aliases: tuple[str, ...] = ()
    numpy: str = ""  # its form in a derived backward pass, if not `np.name(...)`
    expand: "Callable[..., View] | None" = None  # from `call` and the operands: it is then no node of its own
    on_ints: str = ""  # the operator that takes its place where no operand is a float
    on_bools: str = ""  # and where all are booleans
    int_cpp: str = ""  # if not `cpp`
    instructions: int = 14  # for one element; the default suits a function of the math library
    fast_cpp: str = ""  # off by a few float32 roundings
    fast_instructions: int = 0
    fast_is_absolute: bool = False  # the fast form's error does not shrink with the result
    jumps: bool = False  # an operand's last bit may decide the result
    magnifies: bool = False  # an operand's relative error may grow in the result

    @property
    def compares(self) -> bool:
        return self.types is Types.COMPARISON

    def cost(self, fast: bool = False) -> int:
        """Instructions for one element."""
        return self.fast_instructions if fast and self.fast_cpp else self.instructions


OPERATORS: dict[str, Operator] = {}
NARROW_INTEGERS = ("int8", "uint8", "int16", "int32")


def _define(name: str, cpp: str = "", derivative: "Callable[[Point], Partials] | None" = None, **facts: Any) -> None:
    each = Operator(name, cpp, derivative, **facts)
    OPERATORS.update(dict.fromkeys((name, *each.aliases), each))


def _flat(d: "Point") -> "Partials":
    return (0,) * len(d.operands)


# fmt: off

# ---- Arithmetic

_define("add", "+", lambda d: (1, 1), arity=2, types=Types.NUMBER, numpy="+", on_bools="logical_or", instructions=1)
_define("subtract", "-", lambda d: (1, -1), arity=2, types=Types.NUMBER, numpy="-", instructions=1)
_define("multiply", "*", lambda d: (d.term(d.b), d.term(d.a)),
        arity=2, types=Types.NUMBER, numpy="*", on_bools="logical_and", instructions=1)
_define("divide", "/", lambda d: (d.term(d.b, -1), -d.whole(d.y) * d.term(d.b, -1)),
        arity=2, aliases=("true_divide",), numpy="/", fast_cpp="__fdividef({}, {})", fast_instructions=3)
_define("negative", "-", lambda d: -1, types=Types.NUMBER, numpy="-", instructions=0)
_define("positive", expand=lambda call, a: a, types=Types.NUMBER)
_define("square", expand=lambda call, a: call("multiply", a, a), types=Types.NUMBER)
_define("reciprocal", expand=lambda call, a: call("divide", 1.0, a))
_define("sqrt", "sqrtf({})", lambda d: d.term(d.y, -1) * 0.5)
_define("cbrt", "cbrtf({})", lambda d: d.term(d.y, -2) * (1 / 3))
_define("hypot", "hypotf({}, {})", lambda d: (d.term(d.a) * d.term(d.y, -1), d.term(d.b) * d.term(d.y, -1)), arity=2)
_define("power", arity=2, types=Types.NUMBER, aliases=("pow",))  # becomes multiplications, a root or `float_power`
_define("float_power", "powf({}, {})",
        lambda d: (d.term(d.b) * d.of("power", d.a, d.less_one(d.b)), d.term(d.y) * d.of("log", d.a)), arity=2)

# ---- Signs and choices

_define("absolute", "fabsf({})", lambda d: d.of("sign", d.a),
        types=Types.NUMBER, aliases=("abs",), int_cpp="kforge::magnitude({})", instructions=0)
_define("fabs", "fabsf({})", lambda d: d.of("sign", d.a))
_define("sign", "kforge::sign({})", _flat, types=Types.NUMBER, jumps=True)
_define("copysign", "copysignf({}, {})", lambda d: (d.of("sign", d.a) * d.of("sign", d.y), 0), arity=2)
_define("maximum", "kforge::maximum({}, {})", lambda d: d.choice(loses="less_equal"), arity=2, types=Types.NUMBER,
        on_bools="logical_or", int_cpp="kforge::greatest<int64_t>({}, {})", instructions=1)
_define("minimum", "kforge::minimum({}, {})", lambda d: d.choice(loses="greater_equal"), arity=2, types=Types.NUMBER,
        on_bools="logical_and", int_cpp="kforge::least<int64_t>({}, {})", instructions=1)
_define("fmax", "fmaxf({}, {})", lambda d: d.either(d.call("equal", d.y, d.a)), arity=2, on_ints="maximum")
_define("fmin", "fminf({}, {})", lambda d: d.either(d.call("equal", d.y, d.a)), arity=2, on_ints="minimum")
_define("where", "?", lambda d: (0, *d.either(d.a)), arity=3, types=Types.NUMBER, instructions=1)

# ---- Rounding

_define("floor", "floorf({})", _flat, on_ints="positive", jumps=True)
_define("ceil", "ceilf({})", _flat, on_ints="positive", jumps=True)
_define("trunc", "truncf({})", _flat, on_ints="positive", jumps=True)
_define("rint", "rintf({})", _flat, jumps=True)
_define("floor_divide", "floorf(({}) / ({}))", _flat,
        arity=2, types=Types.NUMBER, numpy="//", int_cpp="kforge::floor_div({}, {})", jumps=True)
_define("remainder", "kforge::float_mod({}, {})", lambda d: (1, -d.of("floor_divide", d.a, d.b)),
        arity=2, types=Types.NUMBER, aliases=("mod",), numpy="%", int_cpp="kforge::floor_mod({}, {})", jumps=True)
_define("fmod", "fmodf({}, {})", lambda d: (1, -d.of("trunc", d.call("divide", d.a, d.b))), arity=2, jumps=True)

# ---- Exponentials and logarithms

_define("exp", "expf({})", lambda d: d.term(d.y), fast_cpp="kforge::fast_exp({})", fast_instructions=3, magnifies=True)
_define("exp2", "exp2f({})", lambda d: d.term(d.y) * math.log(2), magnifies=True)
_define("expm1", "expm1f({})", lambda d: d.of("exp", d.a), magnifies=True)
_define("expit", expand=lambda call, a: call("divide", 1.0, call("add", 1.0, call("exp", call("negative", a)))))
_define("log", "logf({})", lambda d: d.term(d.a, -1))
_define("log2", "log2f({})", lambda d: d.term(d.a, -1) * (1 / math.log(2)))
_define("log10", "log10f({})", lambda d: d.term(d.a, -1) * (1 / math.log(10)))
_define("log1p", "log1pf({})", lambda d: d.of("add", 1.0, d.a) ** -1)
_define("logaddexp", "kforge::log_add_exp({}, {})",
        lambda d: (d.falling(d.call("subtract", d.b, d.a)), d.falling(d.call("subtract", d.a, d.b))),
        arity=2, magnifies=True)
_define("logaddexp2", "(1.44269504f * kforge::log_add_exp(0.693147181f * ({}), 0.693147181f * ({})))",
        lambda d: tuple(d.of("add", 1.0, d.call("exp2", d.call("subtract", other, own))) ** -1
                        for own, other in ((d.a, d.b), (d.b, d.a))),
        arity=2, magnifies=True)


def _bell(d: "Point", sign: int) -> "Partials":
    return d.of("exp", (-d.term(d.a, 2)).view(d.y.shape)) * (sign * 2 / math.sqrt(math.pi))


_define("erf", "erff({})", lambda d: _bell(d, 1), numpy="erf({})",
        fast_cpp="kforge::rough_erf({})", fast_instructions=11, fast_is_absolute=True, magnifies=True)
_define("erfc", "erfcf({})", lambda d: _bell(d, -1), numpy="(1 - erf({}))", magnifies=True)

# ---- Circular and hyperbolic functions


def _one(d: "Point", op: str, value: "View") -> "View":
    """1 plus or minus the square of `value`."""
    return d.call(op, 1.0, d.call("square", value))


def _angle(d: "Point") -> "Partials":
    scale = d.term(d.call("hypot", d.a, d.b), -2)
    return d.term(d.b) * scale, -d.term(d.a) * scale


_define("sin", "sinf({})", lambda d: d.of("cos", d.a), magnifies=True)
_define("cos", "cosf({})", lambda d: -d.of("sin", d.a), magnifies=True)
_define("tan", "tanf({})", lambda d: d.whole(_one(d, "add", d.y)), magnifies=True)
_define("sinh", "sinhf({})", lambda d: d.of("cosh", d.a), magnifies=True)
_define("cosh", "coshf({})", lambda d: d.of("sinh", d.a), magnifies=True)
_define("tanh", "tanhf({})", lambda d: d.whole(_one(d, "subtract", d.y)),
        fast_cpp="kforge::rough_tanh({})", fast_instructions=6, fast_is_absolute=True, magnifies=True)
_define("arcsin", "asinf({})", lambda d: d.of("sqrt", _one(d, "subtract", d.a)) ** -1)
_define("arccos", "acosf({})", lambda d: -d.of("sqrt", _one(d, "subtract", d.a)) ** -1)
_define("arctan", "atanf({})", lambda d: d.whole(_one(d, "add", d.a)) ** -1, aliases=("atan",))
_define("arctan2", "atan2f({}, {})", _angle, arity=2)
_define("arcsinh", "asinhf({})", lambda d: d.of("sqrt", _one(d, "add", d.a)) ** -1)
_define("arccosh", "acoshf({})", lambda d: d.of("sinh", d.y) ** -1)
_define("arctanh", "atanhf({})", lambda d: d.whole(_one(d, "subtract", d.a)) ** -1)
_define("deg2rad", expand=lambda call, a: call("multiply", a, math.pi / 180), aliases=("radians",))
_define("rad2deg", expand=lambda call, a: call("multiply", a, 180 / math.pi), aliases=("degrees",))

# ---- Comparisons, logic and bits

_define("less", "<", arity=2, types=Types.COMPARISON, numpy="<", instructions=1)
_define("less_equal", "<=", arity=2, types=Types.COMPARISON, numpy="<=", instructions=1)
_define("greater", ">", arity=2, types=Types.COMPARISON, numpy=">", instructions=1)
_define("greater_equal", ">=", arity=2, types=Types.COMPARISON, numpy=">=", instructions=1)
_define("equal", "==", arity=2, types=Types.COMPARISON, numpy="==", instructions=1)
_define("not_equal", "!=", arity=2, types=Types.COMPARISON, numpy="!=", instructions=1)
_define("isnan", "isnan({})", types=Types.FLOAT_TEST)
_define("isinf", "isinf({})", types=Types.FLOAT_TEST)
_define("isfinite", "isfinite({})", types=Types.FLOAT_TEST)
_define("logical_and", "&&", arity=2, types=Types.LOGICAL, numpy="&", instructions=1)
_define("logical_or", "||", arity=2, types=Types.LOGICAL, instructions=1)
_define("logical_xor", "!=", arity=2, types=Types.LOGICAL, instructions=1)
_define("logical_not", "!", types=Types.LOGICAL, instructions=1)
_define("bitwise_and", "&", arity=2, types=Types.BITS, on_bools="logical_and")
_define("bitwise_or", "|", arity=2, types=Types.BITS, on_bools="logical_or")
_define("bitwise_xor", "^", arity=2, types=Types.BITS, on_bools="logical_xor")
_define("invert", "~", types=Types.BITS, on_bools="logical_not")
_define("left_shift", "(int64_t({}) << ({}))", arity=2, types=Types.BITS)
_define("right_shift", "(int64_t({}) >> ({}))", arity=2, types=Types.BITS)

# ---- Copies, casts and indices

_define("copy", "{}", lambda d: 1, types=Types.INTERNAL, instructions=0)
_define("float", "float({})", types=Types.INTERNAL, numpy=".astype(np.float64)", instructions=1)
_define("int", "int64_t({})", types=Types.INTERNAL, numpy=".astype(np.int64)", instructions=1)
_define("bool", "bool({})", types=Types.INTERNAL, numpy=".astype(bool)", instructions=1)
_define("float16", "__half2float(__float2half({}))", lambda d: 1,
        types=Types.INTERNAL, numpy=".astype(np.float16).astype(np.float64)")
_define("bfloat16", "__bfloat162float(__float2bfloat16({}))", lambda d: 1,
        types=Types.INTERNAL, numpy='.astype("bfloat16").astype(np.float64)')
for _name in NARROW_INTEGERS:
    _define(_name, f"int64_t({_name}_t({{}}))", types=Types.INTERNAL, numpy=f".astype(np.{_name})")
# An index into an axis of the second operand's length. A negative one counts from the end.
_define("wrap", "kforge::wrap({}, {})", arity=2, types=Types.INTERNAL, numpy="np.where({0} < 0, {0} + {1}, {0})")
# A value that was picked by the index in the second operand, which a kernel must hold against the length in the third.
_define("checked", derivative=lambda d: (1, 0, 0), arity=3, types=Types.INTERNAL, numpy="{}")
# A value and its index as one integer, whose maximum is the first of the largest; and that index, given the length.
_define("rank_key", "kforge::rank_key({}, {})", arity=2, types=Types.INTERNAL, instructions=8)
_define("index_of_key", "kforge::index_of_key({})", arity=2, types=Types.INTERNAL, instructions=2)

# fmt: on

FUNCTIONS = {name: each for name, each in OPERATORS.items() if each.types is not Types.INTERNAL}
