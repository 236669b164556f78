"""One PTX instruction's modifiers and operands, as C++ expressions."""

import re
from dataclasses import dataclass

INTEGERS = {
    f"{kind}{width}": f"{'int' if kind == 's' else 'uint'}{width}_t" for kind in "bus" for width in (8, 16, 32, 64)
}
FLOATS = {"f32": "float", "f64": "double"}
HALVES = {"f16": "__half", "bf16": "__nv_bfloat16"}
PAIRS = {"f16x2": "__half2", "bf16x2": "__nv_bfloat162"}
TYPES = {**INTEGERS, **FLOATS, **HALVES, **PAIRS, "pred": "bool"}

_BUILT_INS = {"tid": "threadIdx", "ntid": "blockDim", "ctaid": "blockIdx", "nctaid": "gridDim"}
_SPECIAL_REGISTERS = {
    **{f"%{name}.{axis}": f"::{variable}.{axis}" for name, variable in _BUILT_INS.items() for axis in "xyz"},
    "%laneid": "kfemu::lane()",
    "%warpid": "((::threadIdx.z * ::blockDim.y + ::threadIdx.y) * ::blockDim.x + ::threadIdx.x) / 32",
    "%lanemask_eq": "1u << kfemu::lane()",
    "%lanemask_lt": "(1u << kfemu::lane()) - 1",
    "%lanemask_le": "(2u << kfemu::lane()) - 1",
    "%lanemask_gt": "~1u << kfemu::lane()",
    "%lanemask_ge": "~0u << kfemu::lane()",
    "WARP_SZ": "32",
}


class Unknown(Exception):
    """PTX that has no translation."""


@dataclass
class Instruction:
    """A handler takes each modifier that it understands out of `modifiers`."""

    name: str
    modifiers: list[str]
    operands: list[str]
    registers: dict[str, str]

    def take(self, *choices: str) -> str:
        """The first modifier that is one of `choices`, or "" if there is none."""
        found = next((modifier for modifier in self.modifiers if modifier in choices), "")
        if found:
            self.modifiers.remove(found)
        return found

    def drop(self, pattern: str) -> None:
        """For modifiers that make no difference on a CPU."""
        self.modifiers[:] = [modifier for modifier in self.modifiers if not re.fullmatch(pattern, modifier)]

    def bits(self, operand: str) -> str:
        if operand in self.registers:
            return self.registers[operand]
        if operand in _SPECIAL_REGISTERS:
            return f"kfemu::Bits({_SPECIAL_REGISTERS[operand]})"
        if re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", operand):
            return f"kfemu::Bits(0x{operand[2:]})"
        if re.fullmatch(r"-?(0[xX][\da-fA-F]+|\d+)U?", operand):
            return f"kfemu::Bits({operand.removesuffix('U')}ll)"
        raise Unknown

    def value(self, operand: str, kind: str) -> str:
        if kind in FLOATS and re.fullmatch(r"-?\d+(\.\d*)?([eE][+-]?\d+)?", operand):
            return f"{FLOATS[kind]}({operand})"
        if kind in FLOATS and operand.lower().startswith("0d" if kind == "f32" else "0f"):
            raise Unknown
        return self.predicate(operand) if kind == "pred" else f"kfemu::as<{TYPES[kind]}>({self.bits(operand)})"

    def typed_bits(self, operand: str, kind: str) -> str:
        return f"kfemu::bits({self.value(operand, kind)})"

    def predicate(self, operand: str) -> str:
        return f"({self.bits(operand.lstrip('! '))} {'==' if operand.startswith('!') else '!='} 0)"

    def set(self, operand: str, bits: str) -> str:
        return f"{bits};" if operand == "_" else f"{self.registers[operand]} = {bits};"

    def result(self, kind: str, value: str) -> str:
        """Sets the first operand."""
        return self.set(self.operands[0], f"kfemu::bits({TYPES[kind]}({value}))")

    def address(self, operand: str, space: str) -> str:
        match = re.fullmatch(r"\[([^+]+)((?:\+[^+]+)*)\]", re.sub(r"\s", "", operand))
        if not match:
            raise Unknown
        total = " + ".join(map(self.bits, (match[1] + match[2]).split("+")))
        return f"kfemu::{'shared' if space.startswith('shared') else 'global'}_at({total})"


def elements(operand: str) -> list[str]:
    """Those of a vector operand, or the operand alone."""
    return [element.strip() for element in operand.strip("{}").split(",")]


def width(kind: str) -> int:
    """In bits."""
    return 32 if kind in PAIRS else int(kind.lstrip("bfsu"))
