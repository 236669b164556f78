"""The configs of the direct kernels, and their time from a count of instructions. Its constants are estimates."""

import itertools
import math
from collections.abc import Iterator

from kforge.compiler.kernels.conv.config import DirectConfig
from kforge.compiler.kernels.conv.problem import Problem
from kforge.compiler.schedule.work import slowest
from kforge_toolchain.device import Device

_WARP, _THREADS = 32, 128
_MOST_REGISTERS = 112  # for sums and inputs, of the 168 that a thread may have
_MOST_GRADIENT_REGISTERS = 190  # of 255
_MOST_UNROLLED, _MOST_EPILOGUE = 2048, 4096  # FMAs; instructions
_ISSUES_PER_US = 128 * 1700 * 0.8  # of a multiprocessor, counted by threads
_SETUP, _LOAD, _STORE = 90, 3, 10  # instructions
_L1_SLOTS = 4  # the issue slots that pass while L1 serves one line
_FULL = 384  # threads on a multiprocessor that hide its latencies
_FEW_BYTES = 10  # with so many in flight for each thread, memory runs at half its rate
_GRADIENT_BLOCKS, _MOST_BLOCKS = 2, 2112  # on a multiprocessor, and in all
_LAUNCH_US = 2.0
_CODE_SHARE = 1 / 4000  # for each unrolled load, so that a tie goes to the kernel that compiles faster
_WIDTHS = (1, 2, 4, 7, 8)


def configs(problem: Problem, device: Device) -> Iterator[DirectConfig]:
    """Those that fit the registers. The one with all taps rolled and a single output fits any window."""
    is_gradient, is_line = problem.op == "conv_weight", problem.pixels[:2] == (1, 1)
    for rolled in range(4):
        if rolled in (1, 2) and problem.window[rolled - 1].taps == 1:
            continue
        phases = [1 if axis < rolled else own for axis, own in enumerate(problem.phases)]
        can_grow = [axis >= rolled or own == 1 for axis, own in enumerate(problem.phases)]
        heights = _WIDTHS if can_grow[1] and not is_line else (1,)
        widths = _WIDTHS if can_grow[2] and (problem.channels_last or (is_line and phases[2] == 1)) else (1,)
        for height, width, channels in itertools.product(heights, widths, _channels(problem)):
            tile = (phases[0], phases[1] * height, phases[2] * width)
            config = DirectConfig(
                tile=tile, channels=channels, rolled=rolled, spread=width > 1 and not problem.channels_last
            )
            is_needed = all(
                own < 2 * size or own == least for own, size, least in zip(tile, problem.pixels, phases, strict=True)
            )
            if (is_needed and _fits(config, problem)) or (rolled == 3 and config.area == 1):
                counts = _splits(config, problem, device) if is_gradient else [1]
                yield from (config.model_copy(update={"splits": n}) for n in counts)


def _columns(config: DirectConfig, problem: Problem) -> int:
    """The blocks of one split of a filter's gradient."""
    pairs = math.ceil(problem.groups / config.channels) * problem.outputs * problem.inputs
    return math.ceil(pairs / _lanes(problem)) * problem.taps // math.prod(_inner(config, problem))


def _lanes(problem: Problem) -> int:
    return 16 if problem.channels_last else 1


def _splits(config: DirectConfig, problem: Problem, device: Device) -> list[int]:
    """Those that make whole waves of blocks."""
    wave = _GRADIENT_BLOCKS * device.multiprocessors
    return sorted({max(waves * wave // _columns(config, problem), 1) for waves in (1, 2, 6)})


def is_short(config: DirectConfig, problem: Problem) -> bool:
    """Where strides are not constants, a large tile runs out of registers for its addresses."""
    return math.prod(_halo(config, problem)) <= 24 and math.prod(_inner(config, problem)) <= 32 and config.area <= 32


def _channels(problem: Problem) -> list[int]:
    if problem.is_depthwise:
        return [each for each in (1, 2, 4) if each == 1 or (problem.channels_last and problem.groups % each == 0)]
    if problem.op == "conv_weight":
        return [1]
    fitting = (each for each in (1, 4, 8, 16) if each < 2 * problem.outputs)
    return [each for each in fitting if not problem.channels_last or problem.outputs % each == 0]


def _inner(config: DirectConfig, problem: Problem) -> list[int]:
    return [1 if at < config.rolled else axis.taps for at, axis in enumerate(problem.window)]


def _halo(config: DirectConfig, problem: Problem) -> list[int]:
    """The inputs that one sweep loads, along each axis."""
    found = []
    for at, (axis, tile, taps) in enumerate(zip(problem.window, config.tile, _inner(config, problem), strict=True)):
        step = _WARP if config.spread and at == 2 else 1 if problem.op == "conv_transpose" else axis.stride
        extent = math.ceil(((tile - 1) * step + (taps - 1) * axis.dilation + 1) / problem.phases[at])
        found.append(min(extent, tile * taps))
    return found


def _new_inputs(config: DirectConfig, problem: Problem) -> int:
    """That one sweep takes from memory, for each output."""
    steps = (1 if problem.op == "conv_transpose" else axis.stride for axis in problem.window)
    return math.prod(map(min, steps, _inner(config, problem)))


def _fits(config: DirectConfig, problem: Problem) -> bool:
    taps, halo = math.prod(_inner(config, problem)), _halo(config, problem)
    # Inputs stay for the later taps that meet them: a tile's rows, or whole planes where the tile has several
    rows = halo[0] * halo[1] if config.tile[0] > 1 else min(halo[1], config.tile[1] * problem.window[1].dilation)
    inputs = rows * halo[2] * (config.channels if problem.is_depthwise else 1)
    if taps * config.area > _MOST_UNROLLED * math.prod(problem.phases[config.rolled :]) or taps > 128:
        return False
    if problem.op == "conv_weight":
        return taps * config.channels + config.area + inputs <= _MOST_GRADIENT_REGISTERS
    sums = config.area * (2 if problem.op == "argpool" else 1)
    is_short = config.area * problem.epilogue_instructions <= _MOST_EPILOGUE
    return is_short and max(sums + inputs + config.channels, config.area * (problem.writes + 0.7)) <= _MOST_REGISTERS


def microseconds(config: DirectConfig, problem: Problem, device: Device) -> float:
    taps, loads = math.prod(_inner(config, problem)), math.prod(_halo(config, problem))
    vector, is_gradient = config.channels if problem.is_depthwise else 1, problem.op == "conv_weight"
    spans = (*config.tile[:2], config.tile[2] * (_WARP if config.spread else 1))
    tiles = problem.batch * math.prod(math.ceil(size / own) for size, own in zip(problem.pixels, spans, strict=True))
    tiles *= _WARP if config.spread else 1
    vectors = math.ceil(problem.groups / vector) * math.ceil(problem.outputs * vector / config.channels)
    sweeps = problem.inputs * problem.taps // taps
    stride = 1 if problem.channels_last or problem.op == "conv_transpose" else min(problem.window[2].stride, 8)

    others = (
        math.prod(config.tile)
        if is_gradient
        else taps * math.ceil(config.channels / 4) * bool(problem.operand_bytes[1:])
    )
    fmas = taps * config.area / math.prod(problem.phases)
    sweep = fmas + (loads + others) * _LOAD + loads * vector * (problem.operand_bytes[0] == 2) + 12
    sweep = slowest(sweep, (loads * (stride + 0.5) + others) * _L1_SLOTS)
    if is_gradient:
        whole = math.prod(size // own * own / size for size, own in zip(problem.pixels, spans, strict=True))
        alone = math.prod(config.tile) * (taps * (_LOAD + 2 * vector) + _SETUP)
        lanes, columns = _lanes(problem), _columns(config, problem)
        splits = max(1, min(config.splits, tiles * lanes // _THREADS, _MOST_BLOCKS // columns))
        threads = columns * splits * _THREADS
        issues = tiles * columns * lanes * (sweep + _SETUP + (1 - whole) * alone) + threads * taps * vector * 12
        waves = columns * splits / (_GRADIENT_BLOCKS * device.multiprocessors)
        idle = math.ceil(waves) / waves
        moved = problem.bytes + 8 * splits * 4 * problem.groups * problem.outputs * problem.inputs * problem.taps
    else:
        threads, moved = tiles * vectors, problem.bytes
        issues = threads * (sweeps * sweep + _SETUP + config.area * (problem.epilogue_instructions + _STORE / vector))
        idle = max(1.0, _FULL * device.multiprocessors / threads)
    starved = 1 + _FEW_BYTES / (config.area * _new_inputs(config, problem) * problem.operand_bytes[0])
    times = issues * idle / (_ISSUES_PER_US * device.multiprocessors), moved * starved / device.bytes_per_us
    return slowest(*times) * (1 + loads * _CODE_SHARE) + _LAUNCH_US * len(problem.operand_bytes)
