"""PTX instructions that reach memory or other threads, and the table of all instructions."""

from collections.abc import Callable

from kforge_toolchain.backends.cpu.emulator import arithmetic
from kforge_toolchain.backends.cpu.emulator.operands import HALVES, TYPES, Instruction, Unknown, elements, width

_SPACES = ("global", "shared", "shared::cta")
_ORDERS = ("volatile", "relaxed", "acquire", "release", "acq_rel")
_HINTS = r"weak|cta|gpu|sys|nc|ca|cg|cs|lu|cv|wb|wt|noftz|L[12]::\w+"
_ATOMICS = {name: f"atomic{name.title()}" for name in ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch")}
_ATOMIC_TYPES = {**TYPES, "b64": "unsigned long long", "u64": "unsigned long long", "s64": "long long"}


def _access(op: Instruction, address: str, values: str) -> tuple[str, str, list[tuple[str, str]]]:
    """Code that checks the address, the type, and each element with its place."""
    space, kind = op.take(*_SPACES), op.take(*TYPES)
    polls = op.take(*_ORDERS) and op.name in ("ld", "st")
    may_poll = op.take("cg", "cv") and op.name == "ld"
    op.drop(rf"{_HINTS}|v[248]")
    size, parts = width(kind) // 8, elements(values)
    code = f"char* kfemu_at = kfemu::aligned({op.address(address, space)}, {size * len(parts)});"
    if polls or may_poll:
        code += f" kfemu::{'poll' if polls else 'poll_seldom'}(kfemu_at);"
    return code, kind, [(part, f"kfemu_at + {size * index}") for index, part in enumerate(parts)]


def _load(op: Instruction) -> str:
    code, kind, places = _access(op, op.operands[1], op.operands[0])
    return code + "".join(op.set(part, f"kfemu::load<{TYPES[kind]}>({at})") for part, at in places)


def _store(op: Instruction) -> str:
    code, kind, places = _access(op, op.operands[0], op.operands[1])
    return code + "".join(f"kfemu::store<{TYPES[kind]}>({at}, {op.typed_bits(part, kind)});" for part, at in places)


def _atomic(op: Instruction) -> str:
    """`red` is `atom` without its first operand."""
    address, values, *rest = op.operands if op.name == "red" else op.operands[1:]
    action = op.take(*_ATOMICS, "cas")
    code, kind, places = _access(op, address, values)
    if action in ("min", "max") and kind[0] not in "us":
        raise Unknown
    targets = ["_"] * len(places) if op.name == "red" else elements(op.operands[0])
    for target, (part, at) in zip(targets, places, strict=True):
        function = "atomicCAS" if action == "cas" else _ATOMICS[action]
        arguments = ", ".join(op.value(each, kind) for each in ([part, rest[0]] if action == "cas" else [part]))
        code += op.set(target, f"kfemu::bits(::{function}(({_ATOMIC_TYPES[kind]}*)({at}), {arguments}))")
    return code


def _convert_address(op: Instruction) -> str:
    to_space, space = op.take("to"), op.take(*_SPACES)
    op.drop("u64")
    target, address = op.operands
    if not space:
        raise Unknown
    if space == "global":
        return op.set(target, op.bits(address))
    if to_space:
        return op.set(target, f"{op.bits(address)} % kfemu::SHARED_WINDOW")
    return op.set(target, f"kfemu::bits(kfemu::shared_at({op.bits(address)}))")


def _copy_async(op: Instruction) -> str:
    op.drop("async")
    if op.take("commit_group"):
        return "kfemu::commit_copies();"
    if op.take("wait_group"):
        return f"kfemu::wait_for_copies({op.bits(op.operands[0])});"
    if op.take("wait_all"):
        return "kfemu::commit_copies(); kfemu::wait_for_copies(0);"
    to, source, size, *rest = op.operands[:-1] if op.take("L2::cache_hint") else op.operands
    op.drop(rf"{_HINTS}|shared|shared::cta|global")
    read = op.bits(size)
    if rest:  # a count of bytes to read, or a predicate that says to read none
        is_predicate = op.registers.get(rest[0].lstrip("! "), "").startswith("kfemu_pred")
        read = f"{op.predicate(rest[0])} ? 0 : {read}" if is_predicate else op.bits(rest[0])
    return f"kfemu::copy_async({op.address(to, 'shared')}, {op.address(source, 'global')}, {op.bits(size)}, {read});"


def _matrices(op: Instruction) -> str:
    values, address = op.operands if op.name == "ldmatrix" else reversed(op.operands)
    parts, transposed = elements(values), "true" if op.take("trans") else "false"
    arguments = f"{len(parts)}, {transposed}, {op.address(address, op.take(*_SPACES))}, kfemu_held"
    op.drop("sync|aligned|m8n8|x[124]|b16")
    if op.name == "stmatrix":
        held = ", ".join(op.value(part, "b32") for part in parts)
        return f"uint32_t kfemu_held[] = {{{held}}}; kfemu::store_matrices({arguments});"
    results = "".join(op.set(part, f"kfemu_held[{index}]") for index, part in enumerate(parts))
    return f"uint32_t kfemu_held[4]; kfemu::load_matrices({arguments}); {results}"


def _mma(op: Instruction) -> str:
    op.drop("sync|aligned")
    shape, *layouts, result, left, right, addend = op.modifiers
    if layouts != ["row", "col"] or left != right or result != addend:
        raise Unknown
    op.modifiers.clear()
    depth = {"m16n8k4": 4, "m16n8k8": 8, "m16n8k16": 16}[shape]
    types = f"{ {**HALVES, 'tf32': 'kfemu::Tf32'}[left] }, {TYPES[result]}"
    d, a, b, c = map(elements, op.operands)
    sums = (op.typed_bits(each, "f32" if result == "f32" else "b32") for each in c)
    return (
        f"const kfemu::Bits kfemu_a[] = {{{', '.join(map(op.bits, a))}}}, kfemu_b[] = {{{', '.join(map(op.bits, b))}}};"
        f" kfemu::Bits kfemu_c[] = {{{', '.join(sums)}}}; kfemu::mma_sync<{types}, {depth}>(kfemu_a, kfemu_b, kfemu_c);"
    ) + "".join(op.set(part, f"kfemu_c[{index}]") for index, part in enumerate(d))


def _barrier(op: Instruction) -> str:
    function = "sync_warp" if op.take("warp") else "arrive" if op.take("arrive") else "barrier"
    op.drop("cta|sync|aligned")
    return f"kfemu::{function}({', '.join(map(op.bits, op.operands))});"


def _shuffle(op: Instruction) -> str:
    mode = op.take("idx", "up", "down", "bfly")
    op.drop("sync|b32")
    target, _, in_range = (part.strip() for part in op.operands[0].partition("|"))
    value, operand, control, mask = map(op.bits, op.operands[1:])
    return (
        f"const int kfemu_from = kfemu::source_lane(kfemu::Shuffle::{mode}, {operand}, {control}); "
        + op.set(target, f"kfemu::shuffle({mask}, {value}, kfemu_from < 0 ? kfemu::lane() : kfemu_from)")
        + op.set(in_range or "_", "kfemu_from >= 0")
    )


def _vote(op: Instruction) -> str:
    mode = op.take("all", "any", "uni", "ballot")
    op.drop("sync|pred|b32")
    target, vote, mask = op.operands
    return op.set(target, f"__{mode}_sync({op.bits(mask)}, {op.predicate(vote)})")


def _reduce(op: Instruction) -> str:
    action, kind = op.take("add", "min", "max", "and", "or", "xor"), op.take("s32", "u32", "b32")
    op.drop("sync")
    return op.result(kind, f"__reduce_{action}_sync({op.bits(op.operands[2])}, {op.value(op.operands[1], kind)})")


def _elect(op: Instruction) -> str:
    op.drop("sync")
    lane, elected = (part.strip() for part in op.operands[0].split("|"))
    return (
        f"const unsigned kfemu_first = __builtin_ctz(kfemu::ballot({op.bits(op.operands[1])}, true).all); "
        + op.set(lane, "kfemu_first")
        + op.set(elected, "kfemu_first == kfemu::lane()")
    )


def _always(code: str) -> Callable[[Instruction], str]:
    def handler(op: Instruction) -> str:
        op.modifiers.clear()
        return code

    return handler


HANDLERS: dict[str, Callable[[Instruction], str]] = {
    **arithmetic.HANDLERS,
    **dict.fromkeys(("ld", "ldu"), _load),
    "st": _store,
    **dict.fromkeys(("atom", "red"), _atomic),
    "cvta": _convert_address,
    "cp": _copy_async,
    **dict.fromkeys(("ldmatrix", "stmatrix"), _matrices),
    "mma": _mma,
    **dict.fromkeys(("bar", "barrier"), _barrier),
    "shfl": _shuffle,
    "vote": _vote,
    "redux": _reduce,
    "elect": _elect,
    "trap": _always("kfemu::trap();"),
    **dict.fromkeys(("fence", "membar", "nanosleep"), _always("kfemu::poll(nullptr);")),
    **dict.fromkeys(("prefetch", "prefetchu", "createpolicy", "griddepcontrol", "setmaxnreg"), _always("")),
}
