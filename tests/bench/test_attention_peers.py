"""The peers that put a task's attention on PyTorch's fused kernels, on the CPU."""

import textwrap

import numpy as np
import pytest

from kforge.compiler.frontend.passes import split_pair
from kforge_toolchain.peers.lineup import FLEX, PYTORCH, USUAL, Absent, lineup
from kforge_toolchain.peers.step import Step, timed_task
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data, draw_inputs
from kforge_toolchain.task.trial import outputs_of
from support import write_task

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from kforge_toolchain.peers.attention.program import with_attention  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

INPUTS = """{q: [B, H * G, T, D], k: [B, H, T, D], v: [B, H, T, D], slopes: [H * G], table: [T, T],
  documents: {shape: [B, T], dtype: int32, range: [0, 2]}}""".replace("\n", "")
SCORES = """
i, j = np.arange(T)[:, None], np.arange(T)
s = q.reshape(B, H, G, T, D) @ k[:, :, None].swapaxes(-1, -2) / np.sqrt(D)
s = {}
e = np.exp(s - s.max(axis=-1, keepdims=True))
"""
ENDS = {
    "softmax": "y = ((e / e.sum(axis=-1, keepdims=True)) @ v[:, :, None]).reshape(B, H * G, T, D)",
    "late": "y = ((e @ v[:, :, None]) / e.sum(axis=-1, keepdims=True)).reshape(B, H * G, T, D)",
}
VARIANTS = {
    "plain": "s",
    "causal": "np.where(i >= j, s, -np.inf)",
    "added": "s + np.triu(np.full((T, T), -np.inf), 1)",
    "window": "np.where((i < j) | (i - j >= 5), -1e9, s)",
    "documents": "np.where((documents[:, :, None] == documents[:, None, :])[:, None, None] & (i >= j), s, -np.inf)",
    "alibi": "np.where(i >= j, s - slopes.reshape(H, G, 1, 1) * (i - j), -np.inf)",
    "learned": "(s + table) * 0.5",
    "capped": "np.where(i >= j, 2 * np.tanh(s / 2), -np.inf)",
}
POSITIONS = "i, j = torch.arange(T, device=q.device)[:, None], torch.arange(T, device=q.device)\n"
SDPA = POSITIONS + "y = F.scaled_dot_product_attention(q, k, v, {}, enable_gqa=True)"
STATED = {
    "causal": SDPA.format("is_causal=True"),
    "window": SDPA.format("(i >= j) & (i - j < 5)"),
    "alibi": SDPA.format("(slopes[:, None, None] * (j - i)).masked_fill(i < j, float('-inf'))"),
    "plain": """
        k, v = k.repeat_interleave(G, 1), v.repeat_interleave(G, 1)
        s = q @ k.mT / D**0.5
        s -= s.max(-1, keepdim=True).values
        e = s.exp()
        y = e / e.sum(-1, keepdim=True) @ v""",
    "capped": """
        k, v = k.repeat_interleave(G, 1), v.repeat_interleave(G, 1)
        s = torch.tanh(q @ k.mT / D**0.5 / 2) * 2
        s.masked_fill_(torch.ones(T, T, dtype=torch.bool, device=q.device).triu(1), float("-inf"))
        y = F.dropout(s.float().softmax(-1), 0.1, training=False).to(q.dtype) @ v""",
}


def task_of(folder, variant, end="softmax", peer=None, **more):
    reference, shape = SCORES.format(VARIANTS[variant]) + ENDS[end], "{B: 2, H: 3, G: 2, T: 12, D: 16}"
    path = write_task(folder, reference, INPUTS, "{y: [B, H * G, T, D]}", shape, **more)
    if peer:
        path.write_text(path.read_text() + "peer: |\n" + textwrap.indent(textwrap.dedent(peer).strip(), "  ") + "\n")
    return load_task(path).task


def agreeing(whole, folder, back_end, compiler=lambda module: module):
    """The graph, once it has given the reference's outputs on other data than it was traced on."""
    task, sizes, modules = timed_task(whole), whole.shapes["main"], []
    first, second = (draw_inputs(task, folder, sizes, Data(seed)) for seed in (0, 1))

    def noting(module):
        modules.append(module)
        return compiler(module)

    program = with_attention(whole, sizes, list(map(torch.from_numpy, first.values())), back_end, noting)
    found = program(*map(torch.from_numpy, second.values()))
    for values, truth in zip(found, outputs_of(task, sizes, second).values(), strict=True):
        np.testing.assert_allclose(values.numpy(), truth, rtol=1e-4, atol=2e-5)
    return modules[0].graph


def holds_scores(graph):
    return any(getattr(node.meta.get("val"), "shape", ())[-2:] == (12, 12) and node.users for node in graph.nodes)


@pytest.mark.parametrize(("variant", "end"), [*((each, "softmax") for each in VARIANTS), ("causal", "late")])
def test_a_reference_gets_flex_attention_with_no_matrix_of_its_own(tmp_path, variant, end):
    graph = agreeing(task_of(tmp_path, variant, end), tmp_path, FLEX)
    assert holds_scores(graph) == (variant == "learned")
    assert not any(node.op == "get_attr" for node in graph.nodes)


@pytest.mark.parametrize("variant", STATED)
def test_a_stated_peer_gets_flex_attention(tmp_path, variant):
    assert not holds_scores(agreeing(task_of(tmp_path, variant, peer=STATED[variant]), tmp_path, FLEX))


@pytest.mark.parametrize("variant", [each for each in VARIANTS if each != "capped"])
def test_a_reference_gets_the_fused_operator(tmp_path, variant):
    graph = agreeing(task_of(tmp_path, variant), tmp_path, "flash")
    (call,) = [node for node in graph.nodes if getattr(node.target, "__name__", "") == "sdpa"]
    assert len(call.args) == (3 if variant in ("plain", "causal", "added") else 4)
    assert not any("matmul" in str(node.target) for node in graph.nodes)


@pytest.mark.parametrize(("back_end", "heads"), [("flash", 3), ("efficient", 6)])
def test_the_fused_operator_gets_operands_as_a_user_would_give_them(tmp_path, monkeypatch, back_end, heads):
    """The efficient back end takes no shared keys, and a mask of keys needs no row for each query."""
    monkeypatch.setitem(VARIANTS, "padded", "np.where((documents > 0)[:, None, None, None] | (j == 0), s, -np.inf)")
    fused, shapes = torch.nn.functional.scaled_dot_product_attention, []

    def noting(query, key, value, mask, **options):
        shapes.append((key.shape, mask.shape))
        with sdpa_kernel(SDPBackend.MATH):
            return fused(query, key, value, mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    agreeing(task_of(tmp_path, "padded"), tmp_path, back_end)
    assert shapes == [((2, heads, 12, 16), (2, 1, 1, 12))]


def test_capped_scores_have_no_fused_operator(tmp_path):
    with pytest.raises(Absent, match="more than a scaled product"):
        agreeing(task_of(tmp_path, "capped"), tmp_path, "flash")


@pytest.mark.parametrize(("variant", "back_end"), [("documents", FLEX), ("alibi", FLEX), ("window", "flash")])
def test_dynamo_takes_them_as_one_graph(tmp_path, variant, back_end):
    torch.compiler.reset()
    agreeing(task_of(tmp_path, variant), tmp_path, back_end, torch.compile(fullgraph=True, backend="eager"))


@pytest.mark.parametrize("peer", [None, STATED["causal"]])
def test_a_pair_gets_autograd_s_gradients(tmp_path, peer):
    pair = task_of(tmp_path, "causal", peer=peer, backward="{gradients: [v, q, k]}")
    agreeing(Step.of(pair, split_pair(pair, tmp_path)).pair, tmp_path, "flash")


def test_only_a_task_with_attention_has_these_peers(tmp_path):
    assert lineup(task_of(tmp_path, "window", dtype="bfloat16"), tmp_path) == PYTORCH
    fields = {"inputs": "{x: [B, R, C], w: [C, C]}", "outputs": "{y: [B, R, C]}", "shape": "{B: 2, R: 8, C: 8}"}
    task = load_task(write_task(tmp_path, "h = x @ w\ny = h / (1 + np.exp(-h)) @ w", dtype="float16", **fields)).task
    assert lineup(task, tmp_path) == USUAL
    with pytest.raises(Absent, match="no attention was found"):
        agreeing(task, tmp_path, FLEX)
