"""Runs the PyTorch part of an export on CPU tensors.

The export's Python and its C++ are used as written. Replaced are the CUDA runtime, by tests/exporter/host_runtime.cpp,
what gpu.py asks of PyTorch, and each kernel, by a function of NumPy arrays such as the task's reference.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from kforge_toolchain.build.nvcc import find_nvcc
from kforge_toolchain.check.observe import evaluate

SOURCES = Path(__file__).parent / "exporter"
WORKSPACE_BYTES = 512
_POINTERS = (ctypes.POINTER(kind) for kind in (ctypes.c_void_p, ctypes.c_int, ctypes.c_float))
_KERNEL = ctypes.CFUNCTYPE(None, *_POINTERS, ctypes.c_void_p)


def aligned_empty(sizes, strides, dtype):
    """On a boundary like those of PyTorch's CUDA allocator, and with all bits set, which is NaN."""
    tensor = torch._C._dynamo.guards._empty_strided_cpu(sizes, strides, dtype)
    block = np.full(tensor.nbytes + 512, 255, np.uint8)
    storage = torch.from_numpy(block[-block.ctypes.data % 512 :][: tensor.nbytes]).untyped_storage()
    with torch.autograd._unsafe_preserve_version_counter(() if tensor.is_inference() else (tensor,)):
        return tensor.set_(storage, 0, sizes, strides)


def by_reference(task, sizes, scalars, arrays):
    inputs = {tensor.name: arrays[tensor.name] for tensor in task.inputs}
    for name, values in evaluate(task.model_copy(update={"scalars": scalars}), sizes, inputs, np).items():
        arrays[name][...] = values


class Host:
    """A machine whose tensors all lie on GPU `place`. `calls` has the addresses of each launch's tensors, by name."""

    def __init__(self, folder):
        self._folder, self._callbacks = folder, []
        self._gxx = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", "-Wl,--no-as-needed", f"-I{find_nvcc().include}"]
        self._gxx += ["-include", SOURCES / "host_device.h"]
        (folder / "version").write_text("HOST { global: *; };")
        command = [*self._gxx, SOURCES / "host_runtime.cpp", "-Wl,--version-script=version", "-o", "runtime.so"]
        subprocess.run(command, cwd=folder, check=True)
        self.runtime = ctypes.CDLL(str(folder / "runtime.so"))
        self.runtime.host_log.restype = ctypes.c_char_p
        self.place, self.stream, self.calls, self.bound, self._current = 0, 0, [], [], threading.local()

    def log(self):
        return self.runtime.host_log().decode()

    def load(self, out, name, tasks, kernel=by_reference, empty=aligned_empty):
        """The module NAME.pytorch. `tasks` has the task of each library, by that library's name."""
        spec = importlib.util.spec_from_file_location(f"{name}.pytorch.gpu", out / name / "pytorch/gpu.py")
        gpu = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(gpu)
        gpu.KIND, gpu.empty, gpu.index_of, gpu.torch = "cpu", empty, lambda _: self.place, self._cuda()
        sys.path.insert(0, str(out))
        try:
            library = importlib.import_module(f"{name}.library")
        finally:
            sys.path.remove(str(out))
        library.build = lambda folder, spec, *_: self._build(folder, spec, tasks[spec["name"]], kernel)
        return importlib.import_module(f"{name}.pytorch")

    def _cuda(self):
        @contextlib.contextmanager
        def device(index):
            before, self._current.index = getattr(self._current, "index", 0), index
            self.runtime.host_use(index)
            try:
                yield
            finally:
                self._current.index = before
                self.runtime.host_use(before)

        cuda = SimpleNamespace(
            device=device,
            current_stream=lambda _: None,
            stream=contextlib.nullcontext,
            set_device=lambda _: self.bound.append(threading.get_ident()),
            get_device_capability=lambda index: (8 if index == 2 else 9, 0),
        )
        private = SimpleNamespace(
            _cuda_getDevice=lambda: getattr(self._current, "index", 0), _cuda_getCurrentRawStream=lambda _: self.stream
        )
        return SimpleNamespace(cuda=cuda, _C=private)

    def _build(self, folder, spec, task, kernel):
        name = spec["name"]

        def call(addresses, sizes, scalars, workspace):
            sizes = dict(zip(task.dimensions, sizes, strict=False))
            ctypes.memset(workspace, 255, WORKSPACE_BYTES)
            arrays = {}
            for tensor, address in zip(task.tensors, addresses, strict=False):
                memory = (ctypes.c_char * tensor.nbytes(sizes)).from_address(address)
                arrays[tensor.name] = np.frombuffer(memory, tensor.dtype.numpy).reshape(tensor.extent(sizes))
            self.calls.append({each: array.ctypes.data for each, array in arrays.items()})
            kernel(task, sizes, dict(zip(task.scalars, scalars, strict=False)), arrays)

        self._callbacks.append(_KERNEL(call))
        address = ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value if kernel else 0
        groups = {"const void*": task.tensors, "int": task.dimensions, "float": task.scalars}
        names = {kind: [f"{kind[0]}{place}" for place in range(len(group))] for kind, group in groups.items()}
        parameters = "".join(f"{kind} {each}, " for kind, group in names.items() for each in group)
        lists = "".join(f"{kind} {kind[0]}[] = {{{', '.join([*group, '0'])}}}; " for kind, group in names.items())
        stub = f"""#include <cuda_runtime_api.h>
            extern "C" {{
            void host_launch(cudaStream_t);
            cudaStream_t kforge_{name}_default_stream() {{ return cudaStreamPerThread; }}
            size_t kforge_{name}_workspace_bytes() {{ return {WORKSPACE_BYTES}; }}
            void kforge_{name}_launch({parameters}void* workspace, cudaStream_t stream) {{
              const auto kernel = reinterpret_cast<void (*)(void*, void*, void*, void*)>({address}ul);
              {lists}
              if (kernel) host_launch(stream), kernel(c, i, f, workspace);
            }}
            }}"""
        made = self._folder / f"{name}.so"
        sources = [f"-DKFORGE_SM={spec['capability']}", "-x", "c++", folder / spec["sources"][1], "-"]
        command = [*self._gxx, "-fno-gnu-unique", "-O2" if not kernel else "-O0", self._folder / "runtime.so", *sources]
        subprocess.run([*command, "-o", made], input=stub, text=True, check=True)
        return made.read_bytes()
