"""A config as the device library spells it."""

from collections.abc import Collection

from kforge.compiler.kernels.gemm import float32_wgmma, wgmma_model
from kforge.compiler.kernels.gemm.config import (
    Engine,
    EpilogueSchedule,
    Float32,
    GemmConfig,
    PortableConfig,
    WgmmaConfig,
)

# Each one's class, its header and its idea; the most telling first
_ENGINES = {
    Engine.WGMMA: ("WgmmaGemm", "gemm_wgmma.cuh", "large GEMMs run in persistent blocks, where TMA feeds wgmma"),
    Engine.SKINNY: ("ThinGemm", "gemm_thin.cuh", "a skinny GEMM streams its weights once, with K shared among warps"),
    Engine.MMA: ("MmaGemm", "gemm_mma.cuh", "GEMMs run on tensor cores, fed by a cp.async pipeline"),
    Engine.TF32X3: ("Tf32x3Gemm", "gemm_tf32x3.cuh", "float32 GEMMs run as 3xTF32, which keeps float32's accuracy"),
    Engine.TF32: ("Tf32Gemm", "gemm_tf32x3.cuh", "float32 GEMMs run in TF32, which the task allows"),
    Engine.FMA: ("FmaGemm", "gemm_fma.cuh", "GEMMs run on tiles of float32 FMAs in registers"),
}
_FLOAT32_HEADERS = {Float32.IN_TF32: "gemm/k_major.cuh", Float32.SLICED: "gemm/sliced.cuh"}
_EPILOGUE_HEADERS = {
    EpilogueSchedule.DIRECT: "direct.cuh",
    EpilogueSchedule.TMA_STORE: "staged.cuh",
    EpilogueSchedule.CLUSTER_SPLIT_K: "pooled.cuh",
}


def idea(configs: Collection[GemmConfig]) -> str:
    if form := next(filter(None, map(float32_wgmma.form_of, configs)), None):
        return f"float32 GEMMs run on wgmma, {form}"
    engines = {config.engine for config in configs}
    return next(text for engine, (*_, text) in _ENGINES.items() if engine in engines)


def headers(config: GemmConfig) -> set[str]:
    found = {_ENGINES[config.engine][1], *["gemm/split_tail.cuh"] * config.split_tail}
    found |= {"gemm/stream_k.cuh"} if config.stream_k else set()
    if isinstance(config, WgmmaConfig):
        found |= {_EPILOGUE_HEADERS[config.epilogue], *["padded.cuh"] * config.padded}
        found |= {_FLOAT32_HEADERS[config.float32]} if config.float32 else set()
    return found


def epilogue_schedule(config: WgmmaConfig, results: int, reads: int, has_source: bool, sides: int) -> str:
    if config.epilogue is not EpilogueSchedule.TMA_STORE:
        name = "Direct" if config.epilogue is EpilogueSchedule.DIRECT else "Pooled"
        return f"kforge::{name}<{'/*ALIGNED=*/false' * config.unaligned}>"
    columns = wgmma_model.staged_columns(config, results, sides)
    has_source &= columns == config.tile.n // sides
    if config.ping_pong and config.tile.n > 128 and reads and columns % 64 == 0 and not has_source:
        columns -= 32  # a narrower box has fewer loads in flight, for which registers are short
    extras = [str(results), "/*SOURCE=*/true"][: 2 if has_source else results > 1]
    return f"kforge::Staged<{', '.join([str(columns), *extras])}>"


def portable_call(name: str, config: GemmConfig, prefetches: bool) -> str:
    own: list[object] = [] if config.engine is Engine.FMA else [config.tile.k, config.stages]
    if config.engine is Engine.SKINNY:
        own += ["/*PREFETCH=*/true"] * prefetches
    elif isinstance(config, PortableConfig) and config.rounded:
        own += [_left_sums(config), "/*ROUNDED=*/true"]
    else:
        own += [_left_sums(config)] * config.left_sums
    return f"{_run(name, config, _gemm(f'Operands_{name}', config, own))}(p, queue, /*splits=*/{config.splits});"


def wgmma_call(name: str, config: WgmmaConfig, epilogue: str) -> str:
    whole = f"Operands_{name}"
    plain = f"kforge::Batched<{whole}>" if config.batched else whole
    operands, wrapped = {
        Float32.IN_TF32: ("kforge::FloatsAlongK", f"kforge::KMajor<{whole}, {{}}>"),
        Float32.SLICED: (f"kforge::Slices<{whole}>", "kforge::Sliced<{}>"),
        None: (plain, "kforge::Padded<{}>" if config.padded else "{}"),
    }[config.float32]
    epilogue = f"kforge::PingPong<{epilogue}>" if config.ping_pong else epilogue
    gemm = _gemm(operands, config, [config.stages, _left_sums(config), epilogue])
    cluster = ", ".join(map(str, config.cluster))
    division = f"{{/*splits=*/{config.splits}, /*raster_group=*/{config.raster_group}, /*cluster=*/{{{cluster}}}}}"
    return f"{_run(name, config, wrapped.format(gemm))}(\n      p, queue, {division});"


def _run(name: str, config: GemmConfig, gemm: str) -> str:
    if config.split_tail:
        return f"run_with_tail_{name}<{gemm}, {', '.join(map(str, config.tile))}>"
    if config.stream_k:
        return f"run_streamed_{name}<{gemm}, {config.tile.m}, {config.tile.n}>"
    return f"run_{name}<{gemm}>"


def _gemm(operands: str, config: GemmConfig, own: list[object]) -> str:
    operands = f"kforge::StreamK<{operands}, {config.stream_k}>" if config.stream_k else operands
    parameters = ", ".join(map(str, [operands, config.tile.m, config.tile.n, *own]))
    return f"kforge::{_ENGINES[config.engine][0]}<{parameters}>".replace(" \n", "\n")


def _left_sums(config: GemmConfig) -> str:
    return f"/*LEFT_SUMS=*/{str(config.left_sums).lower()}"
