"""A GEMM, with the elementwise work that follows it as its epilogue."""

from collections.abc import Iterable, Iterator, Sequence

from kforge.compiler.ir import Edge, Kind, Node, Size
from kforge.compiler.ir.sizes import ONE, ZERO, count
from kforge.compiler.kernels import epilogue, expressions, transposed
from kforge.compiler.kernels.gemm import float32_wgmma, library, model, skinny_model, split_tail, stream_k, wgmma_model
from kforge.compiler.kernels.gemm.config import (
    Engine,
    EpilogueSchedule,
    Float32,
    GemmConfig,
    PortableConfig,
    Tile,
    WgmmaConfig,
)
from kforge.compiler.kernels.gemm.model import Problem
from kforge.compiler.kernels.pointwise.kernel import Pointwise
from kforge.compiler.kernels.printer import Stored
from kforge.compiler.kernels.templating import fill
from kforge.compiler.schedule.aliases import count_batch_axes
from kforge.compiler.schedule.kernel import Kernel
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Read, Refusal, Region, merged
from kforge.compiler.schedule.work import instructions_of
from kforge_toolchain.device import Device
from kforge_toolchain.task import DType, Sizes

_TMA_LIMIT = (1 << 31) - 1024  # its coordinates have 32 bits, and a cluster's tiles reach past the end
_LONGEST_IN_TF32 = 1 << 14  # terms that shrink a sum by at most 2^-12
MOST_RESULTS = 3  # that TMA can store


class Gemm(Kernel[GemmConfig]):
    KIND, CONFIG, COST_IS_TIME = "product", GemmConfig, True
    IDEA = "the elementwise work after a GEMM is its epilogue"
    SIDES, PING_PONGS = 1, True

    def __init__(self, program: Program, fusion: Fusion, device: Device) -> None:
        super().__init__(program, fusion, device)
        region = self.region
        self.anchor = region.anchors[0]
        self.left, self.right = self.anchor.operands
        self.left_k_major, self.right_k_major = map(self._is_k_major, self.anchor.operands)
        batch_axes = count_batch_axes(self.anchor)
        self.batches, self.m = count(region.shape[:batch_axes]), count(region.shape[batch_axes:-1])
        self.n, self.k = count(region.shape[-1:]), count(self.anchor.over)
        aliases = (program.aliases.get(edge.node) for edge in self.anchor.operands)
        strided = [alias for alias in aliases if alias and not alias.is_contiguous]
        self._is_strided = bool(strided)
        self._starts_of_views = [alias.start for alias in strided]
        self._strides = [stride for alias in strided for stride in alias.strides[:-1]]
        self.dtypes = [program.buffers[edge.node].dtype for edge in self.anchor.operands]
        is_16_bit = self.dtypes[0] is self.dtypes[1] and self.dtypes[0].size == 2
        # Tensor cores cut off the low bits of what they add, which a float32 result of a float32 task would show.
        self._written = [program.buffers[each.tensor].dtype.size for each in self.stored]
        rounded = program.task.dtype.size == 2 or max(self._written, default=4) < 4
        self.portable = Engine.FMA
        if is_16_bit and rounded and device.capability >= (75 if self.dtypes[0] is DType.FLOAT16 else 80):
            self.portable = Engine.MMA
        elif set(self.dtypes) == {DType.FLOAT32} and "tf32" in program.task.allow and device.capability >= 80:
            self.portable = Engine.TF32
        elif set(self.dtypes) == {DType.FLOAT32} and model.tf32x3_pays(device):
            self.portable = Engine.TF32X3

        # What the epilogue reads and writes a whole tile of. TMA takes the results and one source, of 16-bit types.
        self._tile_reads = {read.node for read in region.reads if read.loops and len(read.loops) == len(region.shape)}
        self._source = next((x.node for x in _matrices(region) if program.buffers[x.node].dtype.size == 2), None)
        suits_tma = len(self._written) <= MOST_RESULTS and set(self._written) == {2} and self.batches == ONE
        self._results = self.stored if suits_tma else []
        self._problems: dict[tuple[tuple[str, int], ...], Problem] = {}

    def _is_k_major(self, edge: Edge) -> bool:
        return edge.axes[-1] >= len(self.region.shape)

    @property
    def stored(self) -> Sequence[Stored]:
        return [Stored(each, each) for each in self.region.writes]

    @property
    def _lengths(self) -> list[Size]:
        """Of the rows of both operands, as they lie in memory."""
        return [self.k if self.left_k_major else self.m, self.k if self.right_k_major else self.n]

    # ---- Matching

    @classmethod
    def seed(cls, program: Program, each: Node) -> Region | None:
        return epilogue.looping(cls.KIND, program, each) if each.kind is Kind.CONTRACT else None

    @classmethod
    def absorb(cls, host: Region, guest: Region) -> Fusion | Refusal | None:
        """A batched GEMM never stores by TMA, so its rows may go anywhere."""
        if host.kind == cls.KIND and count_batch_axes(host.anchors[0]) and transposed.order_of(guest.members[0], host):
            return Fusion(merged([host, guest], host), [host, guest], forwarded={(guest, x.node) for x in guest.reads})
        return epilogue.join(cls.KIND, host, guest)

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        """Elementwise work joins an epilogue that reads the same matrix, and often computes half of it."""
        for guest in program.regions(Pointwise.KIND):
            matrices = set(_matrices(guest))
            for host in program.regions(cls.KIND) if matrices else ():
                if guest in program.cover and matrices.intersection(host.reads) and host.shape == guest.shape:
                    if len(host.members) + len(guest.members) <= 1 + MOST_RESULTS:
                        yield Fusion(merged([host, guest], host), [host, guest])
                    else:
                        yield Refusal([host, guest], "the epilogue would have more results than TMA can store")

    # ---- Planning

    def _problem(self, sizes: Sizes) -> Problem:
        key = tuple(sizes.items())
        if key not in self._problems:
            buffers = self.program.buffers
            left, right = (each.at(sizes) % 2 == 1 and self.portable is Engine.MMA for each in self._lengths[:2])
            self._problems[key] = Problem(
                batches=self.batches.at(sizes),
                m=self.m.at(sizes),
                n=self.n.at(sizes) * self.SIDES,
                k=self.k.at(sizes),
                element_bytes=max(dtype.size for dtype in self.dtypes),
                epilogue_reads=sum(buffers[each].dtype.size for each in self._tile_reads) / self.SIDES,
                epilogue_writes=sum(self._written) / self.SIDES,
                aligned=all(length.at(sizes) % 8 == 0 for length in self._lengths),
                results=len(self._results),
                source=self._source is not None,
                sides=self.SIDES,
                odd=(left, right),
                right_k_major=self.right_k_major,
                instructions=instructions_of(self.program, [each.value for each in self.stored]) / self.SIDES,
                ping_pongs=self.PING_PONGS and self.portable is Engine.MMA,
            )
        return self._problems[key]

    def _fits_tma(self, sizes: Sizes) -> bool:
        problem = self._problem(sizes)
        return max(problem.batches, problem.m, problem.n, problem.k) < _TMA_LIMIT

    def _engines(self, sizes: Sizes) -> list[Engine]:
        problem, capability = self._problem(sizes), self.device.capability
        skinny = self.portable is not Engine.FMA and capability >= 80 and self.left_k_major
        fits_tma = self._fits_tma(sizes)
        if self.batches != ONE:  # nothing is padded, and TMA is given no broadcast
            places = [self.n, *self._starts_of_views, *self._strides]
            fits_tma &= problem.aligned and all(each.at(sizes) % 8 == 0 for each in places)
            fits_tma &= all(ONE.never_above(stride) for stride in self._strides)
        engines = list(dict.fromkeys([Engine.FMA, self.portable]))
        engines += [Engine.SKINNY] * (skinny and problem.m <= skinny_model.MOST_ROWS)
        return engines + [Engine.WGMMA] * (self.portable is Engine.MMA and capability == 90 and fits_tma)

    def _configs(self, sizes: Sizes, *wanted: Engine) -> list[GemmConfig]:
        problem, found = self._problem(sizes), list[GemmConfig]()
        for engine in filter(wanted.__contains__, self._engines(sizes)):
            if engine is Engine.WGMMA:
                tiled = wgmma_model.configs(problem, self.device)
                found += (x.model_copy(update={"batched": True}) for x in tiled) if self.batches != ONE else tiled
            elif engine is Engine.SKINNY:
                found += skinny_model.configs(problem, self.device)
            else:
                own = model.configs(engine, problem, self.device)
                found += (x.model_copy(update={"rounded": True}) for x in own) if self._may_shrink(engine) else own
        return found

    def _may_shrink(self, engine: Engine) -> bool:
        """Whether a sum in the tensor cores could lose more than TF32's own rounding does."""
        longest = max(map(self.k.at, self.program.task.shapes.values()))
        return engine is Engine.TF32 and longest > _LONGEST_IN_TF32

    def configs(self, sizes: Sizes) -> list[GemmConfig]:
        found = self._configs(sizes, *Engine)
        if type(self) is Gemm and self.batches == ONE and self.left_k_major:
            found += split_tail.configs(tuple(found), self._problem(sizes), self.device)
        is_whole = type(self) is Gemm and self.batches == ONE and not self._is_strided
        if is_whole:
            found += stream_k.configs(tuple(found), self._problem(sizes), self.device)
        if is_whole and self.portable in (Engine.TF32X3, Engine.TF32) and self._fits_tma(sizes):
            in_tf32 = self.portable is Engine.TF32 and not self._may_shrink(Engine.TF32)
            form = Float32.IN_TF32 if in_tf32 else Float32.SLICED
            found += float32_wgmma.configs(form, self._problem(sizes), self.device)
        return found

    def first_configs(self, sizes: Sizes) -> list[GemmConfig]:
        return self._configs(sizes, self.portable, Engine.SKINNY)

    def simplest_configs(self, sizes: Sizes) -> list[GemmConfig]:
        return [each for each in self._configs(sizes, Engine.FMA) if each.tile[:2] == (64, 64)]

    def cost(self, config: GemmConfig, sizes: Sizes) -> float:
        if config.split_tail:
            return sum(self._time(*each) for each in split_tail.launches(config, self._problem(sizes), self.device))
        time = self._time(config, self._problem(sizes))
        return stream_k.microseconds(config, time, self._problem(sizes), self.device) if config.stream_k else time

    def _time(self, config: GemmConfig, problem: Problem) -> float:
        if isinstance(config, WgmmaConfig) and config.float32:
            return float32_wgmma.microseconds(config, problem, self.left_k_major, self.device)
        if isinstance(config, WgmmaConfig):
            return wgmma_model.microseconds(config, problem, self.device)
        own = skinny_model if config.engine is Engine.SKINNY else model
        return float(own.microseconds(config, problem, self.device))

    def general(self, timed: Sequence[GemmConfig]) -> GemmConfig:
        timed = list(map(split_tail.without_tail, timed))
        splits = min(max(config.splits for config in timed), 32)
        k, stages = (16, 2) if self.portable is Engine.FMA else (32, 3 if self.device.capability >= 80 else 2)
        rounded = self.portable is Engine.MMA and self.anchor in self.program.magnified
        rounded = rounded or self.portable is Engine.TF32
        for config in timed:
            all_round = min(config.tile[:2]) >= 64 and (config.engine is Engine.FMA or config.tile.k >= k)
            shared = config.engine is Engine.FMA or not (rounded or config.engine is Engine.WGMMA or config.left_sums)
            if all_round and shared:
                return config.model_copy(update={"splits": splits})
        return PortableConfig(engine=self.portable, tile=Tile(64, 64, k), stages=stages, splits=splits, rounded=rounded)

    def adapt(self, config: GemmConfig) -> GemmConfig | str:
        if float32_wgmma.form_of(config) and type(self) is not Gemm:
            return "a float32 GEMM on wgmma joins no other work"
        if isinstance(config, WgmmaConfig) and not self.PING_PONGS:
            config = config.model_copy(update={"ping_pong": False})
        return (config if type(self) is Gemm else split_tail.without_tail(config)).model_copy(
            update={"left_sums": False}
        )

    # ---- Emitting

    @classmethod
    def idea(cls, configs: Sequence[GemmConfig]) -> str:
        return f"{library.idea(configs)}; {cls.IDEA}" if cls.ANY_SIZE else cls.IDEA

    def headers(self, config: GemmConfig) -> set[str]:
        return library.headers(config)

    def emit(self, configs: Sequence[GemmConfig]) -> str:
        tma = any(isinstance(x, WgmmaConfig) and x.epilogue is EpilogueSchedule.TMA_STORE for x in configs)
        has_sums = any(config.left_sums for config in configs)
        return fill(
            "gemm/gemm",
            name=self.name,
            epilogue=self._epilogue(tma),
            functor=self._functor(),
            operands=self._operands(),
            pointers=self._pointers(),
            is_long=self.REVERSIBLE or self._is_strided,
            sizes=[expressions.size(size) for size in (self.batches, self.m, self.n, self.k)],
            tma=self._tma_tensors() if tma else None,
            splits=any(config.splits > 1 and not config.split_tail for config in configs),
            has_tail=any(config.split_tail for config in configs),
            streams=any(config.stream_k for config in configs),
            reduction=self.finishes[0].name if has_sums else None,
        )

    def epilogue(self) -> str:
        return self._epilogue(tma=False)

    def _epilogue(self, tma: bool) -> str:
        return epilogue.functor(self.program, self.region, source=self._source, tma=tma)

    def _functor(self) -> str:
        return f"Epilogue_{self.name}{{p}}"

    def _operands(self) -> str:
        majors = ("K" if k_major else "MN" for k_major in (self.left_k_major, self.right_k_major))
        each = (f"{dtype.c_type}, kforge::Major::{major}" for dtype, major in zip(self.dtypes, majors, strict=True))
        operands = f"kforge::Operands<{', '.join(each)}>"
        return f"kforge::Strided<{operands}>" if self._is_strided else operands

    def _pointers(self) -> list[str]:
        operands = [edge.node for edge in self.anchor.operands]
        if not self._is_strided:
            return list(map(self._pointer, operands))
        found = []
        for each, length, size in zip(operands, self._lengths, (self.m, self.n), strict=True):
            layout = [length, size.combine("*", self.k)]
            if (alias := self.program.aliases.get(each)) and not alias.is_contiguous:
                *batches, pitch, _ = alias.strides
                layout = [pitch, *batches, *each.shape[1 : len(batches)]]
            found.append(f"{{{self._pointer(each)}, {', '.join(str(expressions.size(x)) for x in layout)}}}")
        return found

    def _pointer(self, each: Node | None) -> str:
        return f"p.{self.program.buffers[each].name}" if each else "nullptr"

    def _tma_tensors(self) -> str:
        results = (
            self._pointer(tensor) + f" + {expressions.size(start)}" * (start != ZERO)
            for _, tensor, start in self._results
        )
        fields = [f"/*source=*/{self._pointer(self._source)}", f"/*results=*/{{{', '.join(results)}}}"]
        if any(each.value is not each.tensor for each in self._results):
            pitches = (str(expressions.size(each.tensor.shape[-1])) for each in self._results)
            fields.append(f"/*pitches=*/{{{', '.join(pitches)}}}")
        return f"{{{', '.join(fields)}}}"

    def call(self, config: GemmConfig) -> str:
        if isinstance(config, WgmmaConfig):
            return library.wgmma_call(self.name, config, self._epilogue_schedule(config))
        return library.portable_call(self.name, config, self._can_prefetch())

    def _can_prefetch(self) -> bool:
        """Whether a kernel may run before it, and its weights are there from the start."""
        weights = self.program.storage(self.right.node)
        if weights in self.region.members:  # a slice that is read where it lies
            weights = weights.operands[0].node
        is_fixed = weights.kind is Kind.INPUT and not self.program.task.writes(weights.op)
        return is_fixed and not self._is_strided and self.program.cover.regions[0] is not self.fusion.parts[0]

    def _epilogue_schedule(self, config: WgmmaConfig) -> str:
        return library.epilogue_schedule(
            config, len(self._results), len(self._tile_reads), bool(self._source), self.SIDES
        )

    def describe(self, config: GemmConfig) -> str:
        fused = [f"{', '.join(part.name for part in self.fusion.parts)} in one kernel"] * self.REVERSIBLE
        split = f"split-K of {config.splits}" + " in the last wave" * config.split_tail
        return ", ".join(fused + config.describe() + [split] * (config.splits > 1))

    @property
    def functions(self) -> set[str]:
        return super().functions | {f"finish_tail_{self.name}", f"finish_pieces_{self.name}"}

    def takes_scratch(self, config: GemmConfig) -> bool:
        copies = isinstance(config, WgmmaConfig) and (config.padded or config.float32 is not None)
        return config.splits > 1 or config.left_sums or copies or bool(config.stream_k)

    def conditions(self, config: GemmConfig) -> list[str]:
        short_enough = [f"{expressions.size(self.k)} <= {4 * _LONGEST_IN_TF32}"] * (not isinstance(self.k.head, int))
        if not isinstance(config, WgmmaConfig):
            may_grow = config.engine is Engine.SKINNY and self.m.is_dynamic
            if config.engine is Engine.TF32 and not self._may_shrink(config.engine):
                return short_enough
            return [f"{expressions.size(self.m)} <= {skinny_model.MOST_ROWS_UNTIMED}"] * may_grow
        whole = multiples_of_8([*self._lengths * (not config.padded), *[self.n] * (not config.unaligned)])
        whole += multiples_of_8([*self._starts_of_views, *self._strides])
        whole += [*multiples_of_8([self.k]), *short_enough] if config.float32 is Float32.IN_TF32 else []
        return whole + under_tma_limit([self.batches, self.m, self.n, self.k])


def _matrices(region: Region) -> list[Read]:
    """What it reads element for element."""
    return [read for read in region.reads if read.is_aligned and read.node.shape == region.shape]


def under_tma_limit(sizes: Iterable[Size]) -> list[str]:
    return [f"{expressions.size(size)} < {_TMA_LIMIT}" for size in sizes if size.terms]


def multiples_of_8(sizes: Iterable[Size]) -> list[str]:
    return [
        f"({expressions.size(size)}) % 8 == 0" if size.terms else f"{expressions.size(size)} % 8 == 0"
        for size in sizes
        if not isinstance(size.head, int)
    ]
