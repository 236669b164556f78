"""Kernels in Python on the CPU back end: the same harness as a GPU's, without the capture."""

import importlib.util
import subprocess
import sys
import textwrap

import pytest

import kforge
from hand_samples import samples
from support import ROOT, write_task

pytest.importorskip("torch")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
FEW_ROWS = "constraints: [R <= 3]\n"  # the interpreter takes milliseconds for each


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def checked(folder, code, task=None, name="mine.py", quick=True):
    (folder / "mine.py").write_text("import torch\n" + textwrap.dedent(code).strip() + "\n")
    return kforge.check(task or write_task(folder, "y = 2 * x", shape="{R: 8, C: 16}"), folder / name, quick=quick)


def few_rows(folder, wrong=None):
    samples(folder, wrong, FEW_ROWS)
    for name in ("norm.yaml", "step.yaml"):
        (folder / name).write_text((folder / name).read_text().replace("R: 4096", "R: 3"))
    return folder


def test_a_function_gets_inputs_then_scalars_and_may_update_in_place(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/maths.py").write_text("def scaled(x, by):\n    return x * by\n")
    tensors = {"inputs": "{x: [R, C], m: [R, C]}", "outputs": "{m: [R, C], y: [C, R]}", "scalars": "{rate: 0.5}"}
    code = """
        from lib.maths import scaled
        def step(x, m, rate):
            m += scaled(x, rate)
            return (2 * x).T
        if __name__ == "__main__":
            raise SystemExit
    """
    result = checked(tmp_path, code, write_task(tmp_path, "m = m + rate * x\ny = 2 * x.T", **tensors))
    assert (result.verdict, result.reason) == ("correct", None)
    notes = "\n".join(result.notes)
    assert "allocates `y`, with no poison" in notes
    assert "`y` is not row-major" in notes


@pytest.mark.parametrize(
    ("body", "stage", "said"),
    [
        ("y = torch.empty_like(x); y[:, 1:] = 2 * x[:, 1:]; return y", "small", "`y` is never written"),
        ("return x.mul_(2)", "small", "it writes to its input `x`"),
        ("return 2 * x.double()", "small", "returns `y` as float64, where the task has float32"),
        ("return 2 * x.view(-1, 4)", "small", "it fails at mine.py:3 with RuntimeError: shape"),
        ("return (2 * x).to_sparse()", "small", "the task's tensors are dense"),
        ("return vars(twice).setdefault(str(x.shape), 2 * x)", "small", "`y` is wrong"),
        ("return 2 *", "build", "mine.py:3: invalid syntax"),
        ("nonlocal y", "build", "mine.py:3: no binding for nonlocal"),
    ],
)
def test_a_fault_has_its_place(tmp_path, body, stage, said):
    result = checked(tmp_path, f"def twice(x):\n    {body}", name="mine.py:twice")
    assert (result.verdict, result.stage) == ("rejected", stage)
    assert said in result.reason


def test_memory_that_it_keeps_between_calls_is_not_poisoned(tmp_path):
    code = """
        TWOS = {}
        def twice(x):
            if x.shape not in TWOS:
                TWOS[x.shape] = torch.empty_like(x).fill_(2)
            return torch.mul(x, TWOS[x.shape], out=torch.empty_like(x))
    """
    result = checked(tmp_path, code)
    assert (result.verdict, result.reason) == ("correct", None)
    assert not any("no poison" in note for note in result.notes)


@pytest.mark.parametrize(
    ("reference", "result"), [("x.T", "x.T"), ("0 * x.T + x[0, 0]", "x[0, 0].clone().expand_as(x.T)")]
)
def test_a_view_that_spares_it_the_writing_is_copied_within_its_time(tmp_path, reference, result):
    task = write_task(tmp_path, f"y = {reference}", shape="{R: 8, C: 16}", outputs="{y: [C, R]}")
    result = checked(tmp_path, f"def f(x):\n    return {result}", task)
    assert (result.verdict, result.reason) == ("correct", None)
    assert "`y` is only a view, so a copy of it is timed too" in result.notes
    assert not any("row-major" in note for note in result.notes)


@pytest.mark.parametrize(("kind", "verdict"), [("int64", "correct"), ("int16", "rejected")])
def test_indices_may_be_wider_than_the_tasks_and_not_narrower(tmp_path, kind, verdict):
    outputs = "{y: {shape: [R], dtype: int32}}"
    task = write_task(tmp_path, "y = np.argmax(x, 1)", shape="{R: 8, C: 16}", outputs=outputs)
    assert checked(tmp_path, f"def f(x):\n    return x.argmax(1).to(torch.{kind})", task).verdict == verdict


@pytest.mark.exhaustive
def test_its_own_module_comes_first_in_any_encoding_and_its_data_stays_behind(tmp_path):
    module = "#!/bin/python\n# -*- coding: gbk -*-\n# 这是一个用于计算的常数。它的值等于二。请不要修改它。\nTWO = 2\n"
    (tmp_path / "wave.py").write_bytes(module.replace("\n", "\r\n").encode("gbk"))  # the standard library has one too
    result = checked(tmp_path, "from wave import TWO\ndef f(x):\n    return TWO * x")
    assert (result.verdict, result.reason) == ("correct", None)
    (tmp_path / "two.json").write_text("2")
    result = checked(tmp_path, "TWO = int(open('two.json').read())\ndef f(x):\n    return TWO * x")
    assert result.verdict == "unchecked"
    assert "only its Python and C++ files go with it" in result.reason


def test_what_a_file_sets_in_pytorch_reaches_no_peer():
    code = """
        import torch
        from kforge_toolchain.peers.switches import remember_switches, restore_switches
        remember_switches()
        def state():
            own = torch.empty(1).dtype, torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
            flags = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cudnn.enabled
            return (*own, *flags, torch._inductor.config.epilogue_fusion, torch._dynamo.config.disable)
        before = state()
        torch.set_default_dtype(torch.half), torch.set_grad_enabled(False), torch.use_deterministic_algorithms(True)
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cudnn.enabled = torch._inductor.config.epilogue_fusion = False
        torch._dynamo.config.disable = True
        assert all(new != old for new, old in zip(state(), before))
        restore_switches()
        assert state() == before
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)


def test_what_is_missing_here_says_nothing_against_it(tmp_path):
    result = checked(tmp_path, "import a_library_of_kernels\ndef twice(x): ...")
    assert result.verdict == "unchecked"
    assert "not installed here" in result.reason
    assert "a_library_of_kernels" in result.reason


def test_an_extension_in_cuda_needs_a_gpu_and_not_nvcc(tmp_path):
    result = kforge.check(samples(tmp_path) / "norm.yaml", tmp_path / "extension.cu")
    assert (result.verdict, result.reason) == ("unchecked", "the CPU cannot run a PyTorch extension in CUDA")


@pytest.mark.exhaustive
def test_an_extension_in_cpp_is_built_and_its_own_allocations_are_poisoned(tmp_path):
    (tmp_path / "half.cpp").write_text(
        "#include <torch/extension.h>\nat::Tensor twice(at::Tensor x) {\n  at::Tensor y = at::empty_like(x);\n"
        "  y[0].copy_(2 * x[0]);\n  return y;\n}\n"
    )
    result = kforge.check(write_task(tmp_path, "y = 2 * x"), tmp_path / "half.cpp", quick=True)
    assert "`y` is never written" in result.reason


def test_a_model_new_gets_the_problems_parameters_and_ranks(tmp_path):
    code = """
        class ModelNew(torch.nn.Module):
            def __init__(self, width):
                super().__init__()
                self.bias, self.weight = (torch.nn.Parameter(torch.zeros(width)) for _ in range(2))
                self.width = width

            def forward(self, x, residual):
                sequences, tokens, width = x.shape
                return torch.layer_norm(x + residual, [self.width], self.weight, self.bias)
    """
    result = checked(tmp_path, code, ROOT / "tasks/kernelbench/03_residual_layer_norm.py")
    assert (result.verdict, result.reason) == ("correct", None)
    assert "the module is made for D=768, so no other value was tried" in result.notes


def test_its_autograd_is_held_against_the_inputs_whatever_the_task_saves(tmp_path):
    backward = "{gradients: [x], saved: {e: [R, C]}, inputs: [e], reference: dx = dy * e}"
    task = write_task(tmp_path, "e = np.exp(x)\ny = e + b", inputs="{x: [R, C], b: [C]}", backward=backward)
    code = """
        class Exp(torch.autograd.Function):
            @staticmethod
            def forward(context, x, b):
                context.save_for_backward(e := x.exp())
                return e + b

            @staticmethod
            def backward(context, dy):
                return dy.mul_(context.saved_tensors[0]), None
    """
    result = checked(tmp_path, code, task, "mine.py:Exp")
    assert (result.verdict, result.reason) == ("correct", None)
    result = checked(tmp_path, "def f(x, b):\n    return (x.exp() + b).detach()", task)
    assert "its result has no gradient" in result.reason


@pytest.mark.exhaustive
def test_two_files_with_modules_of_one_name_stay_apart(tmp_path):
    for name, factor in (("right", 2), ("wrong", 3)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "common.py").write_text(f"FACTOR = {factor}")
        (tmp_path / name / "k.py").write_text("import common\ndef f(x):\n    return common.FACTOR * x")
    task = write_task(tmp_path, "y = 2 * x", shape="{R: 8, C: 16}", constraints="[R <= 8, C <= 16]")
    result = kforge.compare(task, [tmp_path / "right/k.py", tmp_path / "wrong/k.py"])
    assert [each.verdict for each in result.kernels] == ["correct", "rejected"]


@needs_triton
def test_a_triton_step_is_right_in_one_pass_and_wrong_in_the_other(tmp_path):
    result = kforge.check(few_rows(tmp_path, "backward") / "step.yaml", tmp_path / "in_triton.py", quick=True)
    assert [each.verdict for each in result.halves.values()] == ["correct", "rejected"]
    assert "`dx` is never written" in result.reason
    assert "the last column of every row" in result.reason


@needs_triton
@pytest.mark.parametrize(
    ("old", "new", "verdict", "said"),
    [
        ("result, at < C)", "result, at <= C)", "rejected", "past the end of `y`"),
        ("values = tl.load(x + row * C + at, at < C, 0.0)", "values = tl.load(x + at)", "rejected", "in_triton.py:14"),
        (
            "BLOCK = 1024",
            "BLOCK = 1024\nfrom triton.language.extra.libdevice import cbrt as sqrt",
            "unchecked",
            "libdevice",
        ),
    ],
)
def test_tritons_interpreter_finds_stray_accesses_and_knows_its_limits(tmp_path, old, new, verdict, said):
    path = few_rows(tmp_path) / "in_triton.py"
    path.write_text(path.read_text().replace(old, new).replace("tl.sqrt", "sqrt" if "sqrt" in new else "tl.sqrt"))
    result = kforge.check(tmp_path / "norm.yaml", path, quick=True)
    assert result.verdict == verdict
    assert said in result.reason


@needs_triton
def test_the_tutorials_kernel_passes_with_an_autotuner_and_libdevice_too(tmp_path):
    tuner = '@triton.autotune([triton.Config({"BLOCK": n}) for n in (4096, 512)], ["C"])\n@triton.jit'
    code = (ROOT / "docs/tutorial/mine.py").read_text().replace("@triton.jit", tuner).replace(", BLOCK=128", "")
    code = "from triton.language.extra.libdevice import rsqrt\n" + code.replace("1 / tl.sqrt", "rsqrt")
    task = (ROOT / "docs/tutorial/unit_rows.yaml").read_text().replace("R: 16384", "R: 3") + FEW_ROWS
    (tmp_path / "task.yaml").write_text(task)
    result = checked(tmp_path, code, tmp_path / "task.yaml", "mine.py:unit_rows")
    assert (result.verdict, result.reason) == ("correct", None)
