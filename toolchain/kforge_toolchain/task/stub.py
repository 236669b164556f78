"""A kernel file to start from: it builds for its task, and computes nothing."""

import re
import textwrap

from kforge_toolchain.task.model import Task, Tensor
from kforge_toolchain.task.names import c_name
from kforge_toolchain.task.signature import Signature

_WIDTH = 120


def kernel_stub(task: Task) -> str:
    signature, output = Signature(task), task.outputs[0]
    parameters = {name: c_type for name, c_type in signature.parameters.items() if name != "stream"}
    kernel, count, index, blocks = (_free(name, parameters) for name in ("compute", "count", "i", "blocks"))
    declared = ", ".join(f"{c_type} {name}" for name, c_type in {**parameters, count: "int64_t"}.items())
    types = {tensor.dtype.c_type for tensor in task.tensors}
    headers = ["cuda_bf16.h"] * ("__nv_bfloat16" in types) + ["cuda_fp16.h"] * ("__half" in types)
    summary = [f"A kernel for the task {task.name}. It must compute:", ""]
    summary += [f"  {line}" for line in task.reference.strip().splitlines()]
    summary += ["", "Its tensors are dense and row-major:", "", *(f"  {_about(task, each)}" for each in task.tensors)]
    where = f" where {' and '.join(f'({each})' for each in task.constraints)}" if task.constraints else ""
    summary += ["", f"It must be right at every positive size{where}. Outputs and workspace hold garbage on entry."]
    comment = "\n".join(f"// {line}".rstrip("\\ \t") for line in summary)  # a backslash would join the next line
    includes = "\n".join(f"#include <{name}>" for name in (*headers, "cuda_runtime.h", "stdint.h"))
    return f"""{comment}
{includes}

{_wrap(f"__global__ void {kernel}({declared}) {{")}
  int64_t {index} = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  for (; {index} < {count}; {index} += int64_t(gridDim.x) * blockDim.x) {{
    // TODO: write {c_name(output.name)}[{index}] here{", and the other outputs" * (len(task.outputs) > 1)}.
  }}
}}

// The bytes of scratch memory that `launch` gets as `workspace`.
{_wrap(f"{signature.workspace_bytes} {{ return 0; }}")}

// Keep this signature. Only enqueue work here, with any number of kernels: do not allocate or synchronise.
{_wrap(f"{signature.launch} {{")}
  const int64_t {count} = {_elements(output)}
  const unsigned {blocks} = {count} < 65536 * 256 ? ({count} + 255) / 256 : 65536;
{_wrap(f"  {kernel}<<<{blocks}, 256, 0, stream>>>({', '.join([*parameters, count])});")}
}}
"""


def _free(name: str, taken: dict[str, str]) -> str:
    return _free(f"{name}_", taken) if name in taken else name


def _about(task: Task, tensor: Tensor) -> str:
    return f"{c_name(tensor.name)}: {tensor.dtype} [{', '.join(tensor.shape)}], {task.role(tensor)}"


def _elements(tensor: Tensor) -> str:
    """The rest of the line that counts them. C++ reads only sums and products as Python does."""
    if not all(re.fullmatch(r"[\w()]+( [-+*] [\w()]+)*", axis) for axis in tensor.shape):
        return f"1;  // TODO: the elements of {c_name(tensor.name)}, which is [{', '.join(tensor.shape)}]"
    product = " * ".join(f"({axis})" if " " in axis else axis for axis in tensor.shape) or "1"
    return re.sub(r"\b[A-Za-z_]\w*", lambda name: f"int64_t({c_name(name[0])})", product) + ";"


def _wrap(line: str) -> str:
    """Breaks a line after commas, and lines the rest up behind its first parenthesis."""
    glued = re.sub(r"(?<=[^, ]) ", "\0", line)
    indent = " " * min(line.index("(") + 1, _WIDTH // 3)
    return textwrap.fill(glued, _WIDTH, subsequent_indent=indent, break_long_words=False).replace("\0", " ")
