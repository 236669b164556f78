"""Every kind of kernel, as a subclass of `schedule.kernel.Kernel`. Where two want one region, the earlier has it."""

import pkgutil

from kforge.compiler.schedule.selector import KernelType

KINDS: list[KernelType] = [
    pkgutil.resolve_name(f"{__package__}.{each}")
    for each in (
        "attention.kernel:Attention",
        "chunked.gemm:ChunkGemm",
        "chunked.rows:ChunkRows",
        "chunked.columns:ChunkColumns",
        "gemm.kernel:Gemm",
        "reduction.axes:AxesReduction",
        "reduction.rows:RowReduction",
        "reduction.columns:ColumnReduction",
        "conv.kernel:Convolution",
        "conv.kernel:Pool",
        "scan.kernel:Scan",
        "scatter.kernel:ScatterAdd",
        "concatenation:Concatenation",
        "pointwise.kernel:Pointwise",
        "b2b_gemm.kernel:B2bGemm",
        "chunked.exponentials:ChunkExponentials",
        "gemm.fused_reduction:GemmWithReduction",
        "gemm.summed:SummedGemm",
        "rotary.kernel:RotaryGemm",
        "gemm.dual:DualGemm",
        "statistics.kernel:GemmWithStatistics",
        "b2b_gemm.in_epilogue:EpilogueGemm",
        "attention.backward:AttentionBackward",
    )
]
