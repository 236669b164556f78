import pytest

from ir.evaluate import assert_same_as_numpy
from ir.references import SIZES, TASKS, make_task
from kforge.compiler.frontend.numpy.tracer import trace
from kforge.compiler.ir import Kind, Untraceable

DISTINCT = {"B": 5, "T": 2, "I": 4, "H": 6, "O": 3}


@pytest.mark.parametrize("sizes", [DISTINCT, dict.fromkeys(SIZES, 1), dict.fromkeys(SIZES, 3)], ids=str)
@pytest.mark.parametrize("name", TASKS)
def test_the_graph_computes_what_the_reference_does(name, sizes):
    assert_same_as_numpy(TASKS[name], sizes)


@pytest.mark.parametrize(
    ("shape", "reference"),
    [
        ("B,I", "y = x; y += 1; y = x * 2"),
        ("B,I", "y = x.copy(); y[y < 0] = 0"),
        ("B,I", "y = np.zeros_like(x)\nfor k in range(3):\n    y += x**k"),
        ("B,I", "rows, columns = x.shape\nassert x.shape == (B, I)\ny = x / columns + rows // 2"),
        ("B,I", "from numpy import exp\ny = exp(x)"),
        ("B,I", "y = np.tril(x) + np.triu(x, 1) * 2"),
        ("B,I", "y = np.broadcast_to(x.sum(0), (B, I))"),
        ("I", "y = np.broadcast_to(x[0], (B, I)).sum(0)"),
        ("I,B", "y = np.transpose(x[None], (2, 0, 1)).squeeze(1)"),
        ("B", "y = np.einsum('bi,bi', x, x) + np.einsum('bi,bi->b', x, x)"),
        ("B,B", "y = np.einsum('bi,ci,i->cb', x, x * x, x[0])"),
        ("T,B,B", "y = x @ (z.sum(1)[:, :, None] * x.T)"),
        ("B,T,T", "y = np.einsum('tbi,ubi->btu', z, z + 1)"),
        ("T,B,T,B", "y = np.einsum('tbi,uci->tbuc', z, z)"),
        ("B,T", "y = z[:, np.arange(B), 0].T"),
        ("I,B", "y = z[0, :, np.arange(I)]"),
        ("B,T", "y = z[np.arange(T), ..., 0].T"),
        ("B", "y = (x @ x.T)[np.arange(B), np.arange(B)]"),
        ("I,B", "y = x.reshape(I, B)"),
        ("B,I", "y = ((x > 0) + (x > 1)) * 1.0 + (x > 0).astype(float) + (x > 1).astype(x.dtype)"),
        ("B", "y = x.var(axis=1, ddof=1) + (x > 0).mean(1) + (x > -9).all(1)"),
        ("B,I", "y = x * 2; y[0, 0] += 5; y[0, -1], y[-1, 0] = y[-1, 0], y[0, -1]"),
        ("B,2*I", "y = np.empty((B, 2 * I)); y[:, ::2] = x * np.arange(0, 2 * I, 2); y[:, 1::2] = np.arange(I, 0, -1)"),
    ],
)
def test_idioms(shape, reference):
    assert_same_as_numpy(make_task("x[B,I] z[T,B,I]", f"y[{shape}]", reference), DISTINCT)


@pytest.mark.parametrize(
    ("reference", "named"),
    [
        ("y = np.sort(x, axis=1)", "`np.sort`"),
        ("y = x.argsort(axis=1)", "`.argsort`"),
        ("y = np.subtract.accumulate(x)", "`np.subtract.accumulate`"),
        ("y = np.linalg.inv(x)", "`np.linalg.inv`"),
        ("y = np.exp(x, out=x)", "`np.exp`"),
        ("y = x.sum(axis=1, where=x > 0)", "`where=`"),
        ("y = x if B > 4 else -x", "a branch"),
        ("y = x if B == I else -x", "a branch"),
        ("y = sum(row for row in x)", "a loop"),
        ("y = [x for _ in range(B)][0]", "`nn.linear_scan`"),
        ("y = [x, x][B]", "used as a Python number"),
        ("y = x[x > 0]", "a mask"),
        ("y = x[:, 1:]", "the slice"),
        ("y = x[:, :4]", "the slice"),
        ("y = x + x.T", "broadcasting [B, I] with [I, B]"),
        ("y = x @ x", "joins an axis"),
        ("y = x.T", "the output `y`"),
        ("y = x * np.array([1, 2])", "broadcasting [B, I] with [2]"),
        ("y = x * np.array([1] * 999)", "a list of 999 values"),
        ("y = x.copy(); y[np.arange(B) // 2] = 1", "assignment at index arrays"),
        ("t = x.T; x += 1; y = t.T", "another view"),
        ("y = x.copy(); row = y[0]; row *= 2", "another view"),
        ("y = x.astype(np.int8) * 100", "int8 arithmetic"),
        ("y = x.astype(np.int8)[::-1].reshape(I, B).T * 100", "int8 arithmetic"),
        ("y = np.einsum('ii->i', x @ x.T)", "einsum"),
        ("y = np.pad(x, 1, constant_values=x[0, :1])", "several `constant_values`"),
        ("import random", "`import random`"),
        ("y = x * np.random.rand()", "`np.random`"),
        ("try:\n    y = np.sort(x)\nexcept Exception:\n    y = x", "`try`"),
        ("y = x.sum(axis=5)", "AxisError"),
    ],
)
def test_what_cannot_be_traced_is_named(reference, named):
    with pytest.raises(Untraceable) as raised:
        trace(make_task("x[B,I]", "y[B,I]", reference))
    assert named in str(raised.value)


def test_the_message_has_the_line():
    with pytest.raises(Untraceable, match=r"`np.sort` \(line 2 of the reference\)"):
        trace(make_task("x[B,I]", "y[B,I]", "a = x + 1\ny = np.sort(a)"))


def test_values_keep_their_first_names_and_are_computed_once():
    graph = trace(make_task("x[B,I]", "y[B,B]", "t = np.exp(x)\nt = t @ np.exp(x).T\ny = t + 1"))
    assert [(graph.names[node], node.op) for node in graph.nodes if node in graph.names] == [
        ("x", "x"),
        ("t", "exp"),
        ("t", "sum"),
        ("y", "add"),
    ]
    (product,) = (node for node in graph.nodes if node.kind is Kind.CONTRACT)
    assert [edge.axes for edge in product.operands] == [(0, 2), (1, 2)]
