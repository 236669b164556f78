"""The PyTorch that a task states, or that is derived from its reference, on the CPU."""

from pathlib import Path

import numpy as np
import pytest

import simulated
from ir.references import SIZES, TASKS, make_task
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.peers.lineup import Absent
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data, draw_inputs
from kforge_toolchain.task.trial import outputs_of
from support import ROOT, write_task

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

from kforge_toolchain.peers.program import trace_peer, untraced_peer  # noqa: E402

MORE = {
    "writes_its_input": make_task("x[B,H]", "y[B,H]", "x -= x.max(axis=1, keepdims=True)\nx[x < -2] = 0\ny = x"),
    "scatter": make_task(
        "table[O+3,I] ids[B]:int32 g[B,I]",
        "table[O+3,I] counts[O+3,O+3]",
        "np.add.at(table, ids, -g)\ncounts = np.zeros((O + 3, O + 3))\nnp.add.at(counts, (ids, ids), 1)",
    ),
    "axes": make_task(
        "x[B,T,H] w[H,T]",
        "a[B] b[H,T,B] c[B,T,H+3] d[B,T,H] e[2,B,H] f[B,T,2] k[B,T]:int32",
        """
        a = np.tensordot(x, w, axes=([1, 2], [1, 0]))
        b = np.moveaxis(np.cumsum(x, axis=1), 0, 2).swapaxes(0, 1)[..., ::-1]
        c = np.pad(np.sort(x), ((0, 0), (0, 0), (1, 2)))
        d = np.roll(np.flip(x, 0), 2, axis=-1) + np.tril(np.ones((T, H))) + np.array([1.0, 2.0, 3.0])[:, None]
        e = np.stack([x[:, 0], np.minimum(0, x[:, -1])])
        f = np.take(x, [3, 1], axis=-1) * np.float32(np.pi) + (1 - (x[..., 5:1:-2] > 0))
        k = x.argmax(-1)
        """,
    ),
    "overwritten_meanwhile": make_task("x[B,I] w[I,H] b[H]", "y[B,H] x[B,I]", "z = x @ w\nx *= 2\ny = z + b"),
}


def tensors(arrays):
    def one(x):
        exact = x.astype(np.float32) if x.dtype.name == "bfloat16" else x.copy()
        return torch.from_numpy(exact).to(getattr(torch, x.dtype.name))

    return [one(x) for x in arrays.values()]


def traced(task, sizes=SIZES):
    return trace_peer(task, sizes, tensors(draw_inputs(task, Path(), sizes, Data(0))))


def operators(program):
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    return [name for name in (str(call).split(".")[1] for call in calls) if name not in ("t", "permute")]


def in_float32(task):
    def widened(declared):
        return tuple(t.model_copy(update={"dtype": task.dtype.FLOAT32}) if t.dtype.is_float else t for t in declared)

    return task.model_copy(
        update={"dtype": task.dtype.FLOAT32, "inputs": widened(task.inputs), "outputs": widened(task.outputs)}
    )


def assert_agrees(task, program, tolerance, sizes=SIZES):
    """On other data than it was traced on."""
    inputs = draw_inputs(task, Path(), sizes, Data(1))
    truth, given = outputs_of(task, sizes, inputs), tensors(inputs)
    for declared, values in zip(task.outputs, program(*given), strict=True):
        assert (values.dtype, values.shape) == (getattr(torch, declared.dtype.value), declared.extent(sizes))
        error = np.linalg.norm(values.double().numpy() - truth[declared.name])
        assert error <= tolerance * np.linalg.norm(truth[declared.name]), declared.name
    for declared, after, before in zip(task.inputs, given, tensors(inputs), strict=True):
        assert task.writes(declared.name) or torch.equal(after, before)


@pytest.mark.parametrize("name", [*TASKS, *MORE])
def test_a_derived_peer_agrees_with_numpy_and_compiles_as_one_graph(name):
    task = (TASKS | MORE)[name]
    assert_agrees(task, traced(task), 1e-4 if task.dtype == "float32" else 3e-2)
    task = in_float32(task)
    torch.compiler.reset()
    assert_agrees(task, torch.compile(traced(task), fullgraph=True, dynamic=False, backend="aot_eager"), 1e-4)


@pytest.mark.parametrize("name", sorted(simulated.TASKS.keys() - {"product_and_average"}))
def test_a_derived_peer_meets_the_kernels_bound(name, tmp_path):
    reference, fields = simulated.TASKS[name]
    task = load_task(write_task(tmp_path, reference, dtype="bfloat16", **fields)).task
    case = Case(Setting(task, tmp_path, task.shapes["main"]), Data(1))
    outputs = zip(task.outputs, traced(task, task.shapes["main"])(*tensors(case.inputs)), strict=True)
    assert not simulated.misses(case, {t.name: values.double().numpy().astype(t.dtype.numpy) for t, values in outputs})


CENTRED = "c = x - x.mean(-1, keepdims=True)\n"


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("y = np.maximum(0, b + x @ w.T)", "linear relu_"),
        ("y = np.where(x > 0, x @ w, 0)", "matmul threshold_backward"),
        ("y = (x > 0).astype(np.float64) * (x @ w)", "matmul threshold_backward"),
        ("e = np.exp(x - x.max(-1, keepdims=True))\ny = e / e.sum(-1)[..., None]", "softmax"),
        ("z = x - x.max(0, keepdims=True)\ny = z - np.log(np.exp(z).sum(0))", "log_softmax"),
        ("z = x @ w + b\ny = z / (1 + np.exp(-z)) * x", "linear silu mul"),
        ("y = x * 0.5 * (1 + erf(x / np.sqrt(2)))", "gelu"),
        ("y = 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))", "gelu"),
        (CENTRED + "y = c / np.sqrt((c * c).mean(-1, keepdims=True) + eps) * b + b", "layer_norm"),
        ("y = b * (x * ((x * x).sum(-1, keepdims=True) / H + eps) ** -0.5)", "rms_norm"),
        # What is only like a fused operator stays as it is, and so does a part that is needed twice.
        ("y = x / (1 + np.exp(-1.702 * x))", "mul exp add div"),
        ("y = x / (np.sqrt((x * x).mean(-1, keepdims=True)) + eps)", "mul mean sqrt add div"),
        ("z = x @ w\ny = (z + b) * z", "matmul add mul"),
        ("y = np.maximum(x, 0)", "relu"),
        ("y = (x > 0) * 0.5", "gt to mul"),
    ],
)
def test_fused_operators_are_used_where_they_do_the_same(reference, expected):
    task = make_task("x[B,T,H] w[H,H] b[H]", "y[B,T,H]", reference, "bfloat16", scalars={"eps": 1e-5})
    program = traced(task)
    assert operators(program) == expected.split()
    assert_agrees(task, program, 2e-2)


@pytest.mark.parametrize("name", ["mlp_forward", "mlp_backward"])
def test_the_shipped_peers_are_right_and_deriving_them_gives_as_few_operators(name):
    task = load_task(ROOT / f"tasks/{name}.yaml").task
    stated, derived = traced(task), traced(task.model_copy(update={"peer": None}))
    assert_agrees(task, stated, 1e-2)
    same = {"linear": "addmm", "matmul": "mm"}
    assert operators(stated) == [same.get(each, each) for each in operators(derived)]


@pytest.mark.parametrize(
    ("name", "sizes", "tolerance"),
    [
        ("attention_forward", {"B": 3, "T": 70, "D": 64}, 1e-2),
        ("grouped_gemm", {"E": 40, "T": 70, "N": 16, "K": 24}, 1e-2),
        ("stencil_3d", {"Z": 5, "Y": 6, "X": 7}, 1e-6),
    ],
)
def test_the_peers_of_the_tasks_for_a_model_are_right_and_compile_as_one_graph(name, sizes, tolerance):
    task = load_task(ROOT / f"tasks/{name}.yaml").task
    program = torch.compile(traced(task, sizes), fullgraph=True, dynamic=False, backend="aot_eager")
    assert_agrees(task, program, tolerance, sizes)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_peer_cannot_be_traced_and_is_right_as_it_is_written():
    task, sizes = load_task(ROOT / "tasks/spmv_csr.yaml").task, {"R": 90, "C": 40, "NNZ": 200}
    with pytest.raises(Absent):
        traced(task, sizes)
    inputs = tensors(draw_inputs(task, ROOT, sizes, Data(1)))
    assert_agrees(task, untraced_peer(task, sizes, inputs), 1e-6, sizes)


def test_an_output_is_copied_only_where_nothing_else_writes_it():
    task = make_task("x[B,H] m[B,H]", "m[B,H] turned[H,B] view[H,B]", "m += x\nturned = (2 * x).T\nview = x.T")
    assert operators(traced(task)) == ["add_", "mul", "clone"]


def test_a_stated_peer_may_use_autograd():
    peer = "v = x.detach().requires_grad_()\n(dx,) = torch.autograd.grad(F.softplus(v * rate), v, dy)"
    task = make_task("x[B,H] dy[B,H]", "dx[B,H]", "dx = rate * dy / (1 + np.exp(-rate * x))", scalars={"rate": 0.5})
    program = traced(task.model_copy(update={"peer": peer}))
    assert_agrees(task, torch.compile(program, fullgraph=True, backend="aot_eager"), 1e-5)
    assert "softplus" not in operators(program)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("y = np.fft.fft(x).real", "`np.fft.fft`"),
        ("y = np.subtract.accumulate(x)", "`np.subtract.accumulate`"),
        ("y = np.sum(x, axis=0, where=x > 0) + x", "`np.sum`"),
        ("y = x + x[x > 0].mean()", "this index"),
        ("y = x if x.sum() > 0 else -x", "a branch"),
    ],
)
def test_what_cannot_be_derived_is_named_with_the_remedy(line, words):
    with pytest.raises(Absent, match=r"at line 2 of the reference; state it under the task's `peer:` key") as caught:
        traced(make_task("x[B,H]", "y[B,H]", f"x = x + 1\n{line}"))
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("peer", "words"),
    [("z = x\ny = F.no_such(z)", "at its line 2: AttributeError"), ("y = x.T", "the shape"), ("y = 2", "not a tensor")],
)
def test_a_stated_peer_that_fails_says_how(peer, words):
    with pytest.raises(Absent, match=words):
        traced(make_task("x[B,H]", "y[B,H]", "y = x").model_copy(update={"peer": peer}))


@pytest.mark.parametrize("path", sorted(ROOT.glob("tasks/trials/*.yaml")), ids=lambda path: path.stem)
def test_the_trial_tasks_peers_are_right(path):
    task = load_task(path).task
    sizes = {name: 11 + 2 * at for at, name in enumerate(task.dimensions)}
    assert_agrees(task, traced(task, sizes), 2e-2, sizes)
