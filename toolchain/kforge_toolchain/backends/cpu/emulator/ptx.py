"""Translates an `asm` statement into C++, instruction by instruction."""

import re
from collections.abc import Sequence

from kforge_toolchain.backends.cpu.emulator.instructions import HANDLERS
from kforge_toolchain.backends.cpu.emulator.operands import Instruction, Unknown
from kforge_toolchain.backends.cpu.emulator.tokens import Token, outermost, partner, spelling

# Whole families, by the names that users know them by.
_FAMILIES = {
    r"^wgmma": "wgmma",
    r"^tcgen05": "tcgen05",
    r"\.bulk|tensormap": "TMA",
    r"mbarrier": "mbarrier",
    r"cluster|^mapa": "clusters",
}
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{};])|(?P<text>[^;]+))")
_INSTRUCTION = re.compile(r"(?:@(?P<guard>!?\s*[%\w$]+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>.*)", re.DOTALL)
_DECLARATION = re.compile(r"\.reg\s*\.(?P<kind>\w+)\s+(?P<names>[%\w$,\s]+)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")


def refusal(feature: str) -> str:
    """What KFEMU_UNSUPPORTED expands to."""
    return f'{{ static const char kfemu_text[] = "kfemu-unsupported:{feature}"; kfemu::unsupported(kfemu_text); }}'


def translate(tokens: Sequence[Token]) -> str:
    """`tokens` lie between the statement's parentheses. The result is one statement, less its semicolon."""
    template, outputs, inputs = _sections(tokens)
    try:
        body = _program(template, len(outputs) + len(inputs))
    except Unknown as unknown:
        # Outputs that were never set would let the compiler drop later code, and with it the other features.
        results = "".join(f'asm volatile("" : "=m"{variable});' for variable in outputs)
        return f"do {{ {refusal(str(unknown))} {results} }} while (0)"
    values = [*(f"kfemu_out{index}" for index in range(len(outputs))), *inputs]
    lines = [
        *(f"auto& kfemu_out{index} = {variable};" for index, variable in enumerate(outputs)),
        *(f"kfemu::Bits kfemu_r{index} = kfemu::bits({value});" for index, value in enumerate(values)),
        f"{{ {body} }}",
        *(f"kfemu::assign(kfemu_out{index}, kfemu_r{index});" for index in range(len(outputs))),
    ]
    return f"do {{ {' '.join(lines)} }} while (0)"


def _sections(tokens: Sequence[Token]) -> tuple[str, list[str], list[str]]:
    """The PTX, and the expressions of the outputs and of the inputs."""
    template, section = "", 0
    expressions: dict[int, list[str]] = {1: [], 2: []}
    for index in outermost(tokens, 0):
        text = tokens[index].text
        if text in (":", "::"):
            section += len(text)
        elif section == 0:
            template += _string(text)
        elif text == "(" and section in expressions:
            expressions[section].append(spelling(tokens[index : partner(tokens, index) + 1]))
    return template, expressions[1], expressions[2]


def _string(literal: str) -> str:
    if literal.startswith("R"):
        return literal[literal.find("(") + 1 : literal.rfind(")")]
    return re.sub(r"\\(.)", lambda escape: "\n" if escape[1] in "nr" else " ", literal[1:-1])


def _program(template: str, operands: int) -> str:
    text = re.sub(r"//[^\n]*|/\*.*?\*/", " ", template, flags=re.DOTALL).replace("%%", "%")
    for pattern, family in _FAMILIES.items():
        if any(re.search(pattern, word) for word in re.findall(r"[\w.:]+", text)):
            raise Unknown(family)
    registers = {f"%{index}": f"kfemu_r{index}" for index in range(operands)}
    lines = []
    for statement in _STATEMENT.finditer(text.strip()):
        if statement["brace"]:
            lines.append(statement["brace"])
        elif declaration := _DECLARATION.fullmatch(statement["text"]):
            for name in re.findall(r"[%\w$]+", declaration["names"]):
                registers[name] = f"kfemu_{declaration['kind']}_" + re.sub(r"\W", "_", name)
                lines.append(f"kfemu::Bits {registers[name]} = 0;")
        else:
            lines.append(_instruction(statement["text"].strip(), registers))
    if lines.count("{") != lines.count("}"):
        raise Unknown("PTX blocks that span several asm statements")
    return " ".join(lines)


def _instruction(text: str, registers: dict[str, str]) -> str:
    match = _INSTRUCTION.fullmatch(text)
    if not match or match["opcode"].endswith(":") or match["opcode"].startswith("bra"):
        raise Unknown("PTX labels, branches and directives")
    name, *modifiers = match["opcode"].split(".")
    operands = [operand.strip() for operand in _OPERAND.findall(match["operands"])]
    instruction = Instruction(name, modifiers, operands, registers)
    try:
        code = HANDLERS[name](instruction)
        guard = f"if ({instruction.predicate(match['guard'])}) " if match["guard"] else ""
    except (Unknown, LookupError, ValueError):  # an opcode, a type or a number of operands that no handler expects
        code = None
    if code is None or instruction.modifiers:  # a modifier that no handler took might change the meaning
        raise Unknown(f"PTX {match['opcode']}")
    return f"{guard}{{ {code} }}"
