"""Rough counts of what a region takes, whichever kind of kernel runs it."""

import math
from collections.abc import Iterable

from kforge.compiler.ir import Kind, Node
from kforge.compiler.ir.operators import OPERATORS
from kforge.compiler.ir.sizes import count
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Region
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes

_INDEXED_LOAD = 14  # instructions
_FLOPS_PER_US = 6e6  # of a multiprocessor's tensor cores, where the card has not been measured
_NOT_HIDDEN = 0.5  # of the shorter of memory's time and the tensor cores', behind the longer
_KERNEL_US = 4  # to start, fill the GPU and drain it


def instructions(program: Program, each: Node) -> int:
    """For one element of an elementwise operation."""
    return OPERATORS[each.op].cost(each in program.fast) if each.kind is Kind.MAP else _INDEXED_LOAD


def epilogue_instructions(program: Program, regions: Iterable[Region]) -> int:
    """For one element of regions that are computed together, and so share what they have in common."""
    return instructions_of(program, [each for region in regions for each in region.writes])


def instructions_of(program: Program, values: Iterable[Node]) -> int:
    maps = [each for each in values if each.kind is Kind.MAP]
    seen = set(maps)
    for each in maps:
        operands = (edge.node for edge in each.operands if edge.node.kind is Kind.MAP and edge.node.shape)
        fresh = [operand for operand in operands if operand not in seen and operand not in program.buffers]
        maps += fresh
        seen.update(fresh)
    return sum(instructions(program, each) for each in maps)


def bytes_moved(program: Program, region: Region, sizes: Sizes) -> int:
    return bytes_of(program, {*(read.node for read in region.reads), *region.writes}, sizes)


def bytes_of(program: Program, tensors: Iterable[Node], sizes: Sizes) -> int:
    return sum(count(each.shape).at(sizes) * program.buffers[each].dtype.size for each in tensors)


def microseconds_alone(program: Program, region: Region, sizes: Sizes, device: Device) -> float:
    """As a kernel of its own, from its bytes and FLOPs."""
    anchors = [*region.anchors, *program.scores.products(region.anchors)]
    flops = sum(2 * count(each.loops).at(sizes) for each in anchors if each.kind is Kind.CONTRACT)
    rate = device.rates.tensor_flops_per_s / 1e6 if device.rates else _FLOPS_PER_US * device.multiprocessors
    lesser, greater = sorted([bytes_moved(program, region, sizes) / device.bytes_per_us, flops / rate])
    return greater + _NOT_HIDDEN * lesser + _KERNEL_US


def slowest(*times: float, sharpness: int = 4) -> float:
    """Things that overlap take a little longer than the slowest of them."""
    return math.pow(sum(time**sharpness for time in times), 1 / sharpness)
