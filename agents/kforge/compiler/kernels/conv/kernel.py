"""A convolution, one of its gradients or a pool, with the elementwise work that follows it as its epilogue."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from kforge.compiler.ir import Kind, Node
from kforge.compiler.ir.geometry import Image
from kforge.compiler.ir.sizes import ONE, Size
from kforge.compiler.ir.windows import geometry_of
from kforge.compiler.kernels import epilogue, expressions
from kforge.compiler.kernels.conv import direct_model, implicit_model, wgmma_model
from kforge.compiler.kernels.conv.config import DirectConfig, ImplicitConfig, WgmmaConvConfig, WindowConfig
from kforge.compiler.kernels.conv.printer import ElementBody
from kforge.compiler.kernels.conv.problem import Problem, five_axes, three_axes
from kforge.compiler.kernels.gemm.model import tf32x3_pays
from kforge.compiler.kernels.templating import fill
from kforge.compiler.schedule.kernel import Kernel
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, Region
from kforge.compiler.schedule.work import bytes_moved, epilogue_instructions
from kforge_toolchain.device import Device
from kforge_toolchain.task import DType, Sizes
from kforge_toolchain.task.dims import names_in


class _Write(NamedTuple):
    name: str
    c_type: str
    code: str


class Convolution(Kernel[WindowConfig]):
    KIND, CONFIG, COST_IS_TIME = "conv", WindowConfig, True
    IDEA = "a convolution is an implicit GEMM or a direct kernel, and the elementwise work after it is its epilogue"
    ANCHOR: ClassVar[Kind] = Kind.CONV

    def __init__(self, program: Program, fusion: Fusion, device: Device) -> None:
        super().__init__(program, fusion, device)
        self._anchor = anchor = self.region.anchors[0]
        self._geometry = geometry = geometry_of(anchor)
        self._is_gradient = anchor.op == "conv_weight"
        self._image, self._outputs = (
            geometry.operands[0],
            geometry.operands[1] if self._is_gradient else geometry.result,
        )
        self._is_depthwise = self._image.shape[1] == self._outputs.shape[1] == geometry.groups
        self._buffers = [program.buffers.get(edge.node) for edge in anchor.operands]
        self._dtypes = [each.dtype if each else DType.FLOAT32 for each in self._buffers]
        # Tensor cores take 16-bit operands as a GEMM's do. All else is widened, and runs as 3xTF32.
        is_16_bit = set(self._dtypes) == {program.task.dtype} and program.task.dtype.size == 2
        self._core_type = program.task.dtype if is_16_bit else DType.FLOAT32
        self._in_tf32 = set(self._dtypes) == {DType.FLOAT32} and "tf32" in program.task.allow
        pays = device.capability >= 80 if is_16_bit or self._in_tf32 else tf32x3_pays(device)
        self._has_cores = self.ANCHOR is Kind.CONV and pays
        shapes = [
            self._image.shape[1:],
            self._outputs.shape[1:],
            geometry.operands[-1].shape[1:],
            geometry.result.shape[1:],
        ]
        shapes.append(geometry.operands[-1].shape[:1] * (self.ANCHOR is Kind.CONV and not self._is_gradient))
        self._dimensions = sorted(
            {name for shape in shapes for size in (*shape, geometry.groups) for name in names_in(str(size))}
        )
        self._problems: dict[tuple[tuple[str, int], ...], Problem] = {}

    # ---- Matching

    @classmethod
    def seed(cls, program: Program, each: Node) -> Region | None:
        return epilogue.looping(cls.KIND, program, each) if each.kind is cls.ANCHOR else None

    @classmethod
    def absorb(cls, host: Region, guest: Region) -> Fusion | Refusal | None:
        return epilogue.join(cls.KIND, host, guest)

    # ---- Planning

    def _problem(self, sizes: Sizes) -> Problem:
        key = tuple(sizes.items())
        if key not in self._problems:
            batch, outputs, *pixels = (size.at(sizes) for size in five_axes(self._outputs.shape))
            groups = self._geometry.groups.at(sizes)
            self._problems[key] = Problem(
                op=self._anchor.op,
                window=three_axes(self._geometry.window),
                channels_last=self._image.channels_last,
                is_depthwise=self._is_depthwise,
                batch=batch,
                groups=groups,
                inputs=self._image.shape[1].at(sizes) // groups,
                outputs=outputs // groups,
                pixels=tuple(pixels),
                image=tuple(size.at(sizes) for size in five_axes(self._image.shape)[2:]),
                operand_bytes=tuple(dtype.size for dtype in self._dtypes),
                bytes=bytes_moved(self.program, self.region, sizes),
                in_tf32=self._in_tf32,
                writes=len(self.region.writes),
                epilogue_instructions=epilogue_instructions(self.program, [self.region]),
            )
        return self._problems[key]

    def _portable(self, sizes: Sizes) -> list[WindowConfig]:
        problem = self._problem(sizes)
        found: list[WindowConfig] = list(direct_model.configs(problem, self.device))
        if self._has_cores and not self._is_depthwise:
            found += implicit_model.configs(problem, self._core_type.size, self.device)
        return found

    def configs(self, sizes: Sizes) -> list[WindowConfig]:
        own = tuple(sizes[name] for name in self._dimensions)
        found = self._portable(sizes)
        if self._has_cores and not self._is_depthwise and self.device.capability == 90:
            found += wgmma_model.configs(self._problem(sizes), self.device)
        return [each.model_copy(update={"sizes": own}) for each in found]

    def first_configs(self, sizes: Sizes) -> list[WindowConfig]:
        return [each for each in self.configs(sizes) if not isinstance(each, WgmmaConvConfig)]

    def simplest_configs(self, sizes: Sizes) -> list[WindowConfig]:
        """Direct kernels that take any size, and compile quickly."""
        problem = self._problem(sizes)
        found = direct_model.configs(problem, self.device)
        return [x for x in found if direct_model.is_short(x, problem) and not self.conditions(x)]

    def cost(self, config: WindowConfig, sizes: Sizes) -> float:
        if isinstance(config, ImplicitConfig):
            return implicit_model.microseconds(config, self._problem(sizes), self._core_type.size, self.device)
        if isinstance(config, WgmmaConvConfig):
            return wgmma_model.microseconds(config, self._problem(sizes), self.device)
        assert isinstance(config, DirectConfig)
        return direct_model.microseconds(config, self._problem(sizes), self.device)

    def general(self, timed: Sequence[WindowConfig]) -> WindowConfig:
        sizes = next(iter(self.program.task.shapes.values()))
        if isinstance(timed[0], WgmmaConvConfig):
            timed = [min(self._portable(sizes), key=lambda each: self.cost(each, sizes))]
        if isinstance(timed[0], ImplicitConfig):
            rounded = self._core_type.size == 2 and (self._is_gradient or self._anchor in self.program.magnified)
            own = implicit_model.with_spare_registers(timed[0], self._is_gradient) if rounded else timed[0]
            return own.model_copy(update={"rounded": rounded, "sizes": ()})
        return min(self.simplest_configs(sizes), key=lambda each: self.cost(each, sizes))

    def conditions(self, config: WindowConfig) -> list[str]:
        if config.sizes or not (isinstance(config, DirectConfig) and self._image.channels_last):
            return [f"p.{name} == {size}" for name, size in zip(self._dimensions, config.sizes, strict=False)]
        channels = self._outputs.shape[1] // (ONE if self._is_depthwise else self._geometry.groups)
        whole = f"({expressions.size(channels)}) % {config.channels} == 0"
        return [] if channels.is_multiple_of(config.channels) else [whole]

    # ---- Emitting

    def _takes_vectors(self, config: WindowConfig) -> bool:
        return (
            isinstance(config, ImplicitConfig)
            and self._image.channels_last
            and not self._is_gradient
            and self._outputs.shape[1] != ONE
        )

    def emit(self, configs: Sequence[WindowConfig]) -> str:
        program, geometry, anchor = self.program, self._geometry, self._anchor
        body = ElementBody(program, self.region, geometry.result, {anchor: "total"})
        writes = [
            _Write(program.buffers[each].name, expressions.C_TYPES[each.number], body.value(each).text)
            for each in self.region.writes
        ]
        operand = anchor.operands[0].node
        source = None if self._buffers[0] else ElementBody(program, Region(self.KIND, operand.shape), self._image, {})
        transposed = _flag(anchor.op == "conv_transpose")
        return fill(
            "conv/conv",
            name=self.name,
            kind=self.KIND,
            rank=len(geometry.window),
            axes=[
                f"kforge::conv::Axis<{transposed}, /*taps=*/{taps}, /*stride=*/{stride}, /*dilation=*/{dilation}, "
                f"/*pad=*/{pad}>"
                for taps, stride, dilation, pad, _ in three_axes(geometry.window)
            ],
            source=source,
            pooled=source and source.value(operand),
            by_vector=any(map(self._takes_vectors, configs)) and epilogue.functor(program, self.region),
            body=not all(map(self._takes_vectors, configs)) and body,
            writes=writes,
            dimensions=self._dimensions,
            packs=self.ANCHOR is Kind.CONV,
            is_gradient=self._is_gradient,
            tensors=[_tensor(each) for each in (self._image, geometry.operands[-1], geometry.result)],
            groups=expressions.size(geometry.groups),
            pointers=[f"p.{each.name}" if each else "nullptr" for each in (*self._buffers, None)[:2]],
        )

    def call(self, config: WindowConfig) -> str:
        window, types = f"Window_{self.name}", ", ".join(dtype.c_type for dtype in self._dtypes)
        layout = f"/*channels_last=*/{_flag(self._image.channels_last)}"
        if isinstance(config, WgmmaConvConfig):
            m, n, k = config.tile
            kernel, types = "WgmmaConv", f"/*split=*/{_flag(not self._in_tf32)}"
            options = f"{n}, {k}, /*stages=*/{config.stages}, /*warpgroups=*/{m // 64}, /*blocks=*/{config.blocks}"
        elif isinstance(config, ImplicitConfig):
            numbers = ", ".join(map(str, (*config.tile, config.stages, *config.warps)))
            math = "TF32" if self._in_tf32 else "ROUNDED" if config.rounded else "USUAL"
            tiles = f"kforge::conv::Tiles<{self._core_type.c_type}, {numbers}, kforge::conv::Math::{math}>"
            own = f"/*channels_last=*/{_flag(self._takes_vectors(config))}, /*gather=*/{_flag(config.gather)}"
            kernel, options = (
                ("WeightGradientGemm", tiles) if self._is_gradient else ("ImplicitGemm", f"{tiles}, {own}")
            )
        else:
            assert isinstance(config, DirectConfig)
            numbers = ", ".join(map(str, config.tile))
            options = f"kforge::conv::Tiled<{window}, {numbers}, /*rolled=*/{config.rolled}{', 32' * config.spread}>"
            weighted = "DEPTHWISE" if self._is_depthwise else "DENSE"
            op = self._anchor.op.upper() if self.ANCHOR is Kind.POOL else weighted
            options += f", kforge::conv::Direct::{op}" * (not self._is_gradient) + f", {layout}, {config.channels}"
            kernel = "DirectWeightGradient" if self._is_gradient else "DirectConv"
        kernel = f"kforge::conv::{kernel}<{window}, {options}, {types}>"
        sizes = "".join(f", /*{name}=*/{size}" for name, size in zip(self._dimensions, config.sizes, strict=False))
        if self._is_gradient:
            return f"run_{self.name}<{kernel}{sizes}>(p, queue, /*splits=*/{config.splits});"
        functor = "Epilogue" if self._takes_vectors(config) else "Elements"
        return f"run_{self.name}<{kernel}, {functor}_{self.name}{sizes}>(p, queue);"

    def headers(self, config: WindowConfig) -> set[str]:
        if isinstance(config, DirectConfig):
            return {"conv/direct.cuh"}
        if isinstance(config, WgmmaConvConfig):
            return {"conv/wgmma.cuh"}
        return {"conv/weight_gradient.cuh" if self._is_gradient else "conv/implicit_gemm.cuh"}

    @property
    def functions(self) -> set[str]:
        return super().functions | {f"pack_{self.name}"}

    def takes_scratch(self, config: WindowConfig) -> bool:
        return self.ANCHOR is Kind.CONV

    def describe(self, config: WindowConfig) -> str:
        tile, splits = "x".join(map(str, config.tile)), f", split {config.splits} ways" * (config.splits > 1)
        if isinstance(config, DirectConfig):
            return f"a direct kernel, {tile} pixels by {config.channels} channels a thread{splits}"
        if isinstance(config, WgmmaConvConfig):
            math = "tf32" if self._in_tf32 else "3xtf32"
            return f"an implicit GEMM by {math} on wgmma, {tile} tiles, {config.stages} stages"
        assert isinstance(config, ImplicitConfig)
        engine = "mma.sync" if self._core_type.size == 2 else "tf32" if self._in_tf32 else "3xtf32"
        gathered = ", reading planes where they lie" * config.gather
        return f"an implicit GEMM by {engine} on {tile} tiles, {config.stages} stages{gathered}{splits}"


class Pool(Convolution):
    """Unless its operand is in memory anyway, it computes that as it goes."""

    KIND, ANCHOR = "pool", Kind.POOL
    IDEA = "a pool is fused with the elementwise work before and after it"


def _flag(value: bool) -> str:
    return str(value).lower()


def _tensor(image: Image) -> str:
    sizes: Sequence[Size] = five_axes(image.shape)
    layout = "channels_last" if image.channels_last else "planar"
    return f"kforge::conv::Tensor::{layout}({', '.join(str(expressions.size(size)) for size in sizes)})"
