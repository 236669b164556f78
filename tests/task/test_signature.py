import subprocess

from kforge_toolchain.build.nvcc import find_nvcc
from kforge_toolchain.task import Signature


def test_names_from_c_headers_compile(load, tmp_path):
    signature = Signature(
        load("""
            dtype: float16
            shapes: {main: {I: 8, EOF: 4}}
            inputs: {NAN: [I], errno: {shape: [EOF], dtype: uint8, range: [0, 9]}, linux: [I]}
            scalars: {gamma: 1}
            outputs: {y1: [I]}
            reference: y1 = NAN * gamma
        """).task
    )
    assert signature.workspace_bytes == 'extern "C" size_t workspace_bytes(int I, int EOF_arg)'
    source = tmp_path / "stub.cpp"
    source.write_text(
        f"#include <errno.h>\n#include <math.h>\n#include <stdio.h>\n{signature.header}{signature.launch} {{}}"
    )
    done = subprocess.run(["g++", "-fsyntax-only", "-I", find_nvcc().include, source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
