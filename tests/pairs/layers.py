"""Forward passes to differentiate: each in NumPy, and again in PyTorch for autograd."""

from support import write_task

ROWS = {"inputs": "{x: [B, H], w: [H]}", "outputs": "{y: [B, H]}", "shape": "{B: 4096, H: 1024}"}
NARROW = "{B: 262144, I: 64, H: 128, O: 16}"
W1, W2, W3 = "{shape: [H, I], scale: 0.1}", "{shape: [O, H], scale: 0.1}", "{shape: [H, H], scale: 0.1}"
MLP = {"inputs": f"{{x: [B, I], w1: {W1}, b1: [H], w2: {W2}, b2: [O]}}", "outputs": "{y: [B, O]}", "shape": NARROW}
LABELS = "labels: {shape: [B], dtype: int32, range: [0, H]}"


def mlp(activation, in_torch):
    return f"z = x @ w1.T + b1\nh = {activation}\ny = h @ w2.T + b2", f"y = {in_torch}(x @ w1.T + b1) @ w2.T + b2", MLP


LAYERS = {
    "gelu": mlp("0.5 * z * (1 + erf(z / np.sqrt(2)))", "F.gelu"),
    "gelu_tanh": mlp(
        "0.5 * z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))",
        "(lambda z: F.gelu(z, approximate='tanh'))",
    ),
    "relu": mlp("np.maximum(z, 0)", "F.relu"),
    "silu": mlp("z / (1 + np.exp(-z))", "F.silu"),
    "elu": mlp("np.where(z > 0, z, np.exp(z) - 1)", "F.elu"),
    "softplus": mlp("np.log1p(np.exp(z))", "F.softplus"),
    "three_layers": (
        "h1 = np.maximum(x @ w1.T + b1, 0)\nh2 = np.maximum(h1 @ w3.T + b3, 0)\ny = h2 @ w2.T + b2",
        "y = F.linear(F.linear(F.linear(x, w1, b1).relu(), w3, b3).relu(), w2, b2)",
        {**MLP, "inputs": f"{{x: [B, I], w1: {W1}, b1: [H], w3: {W3}, b3: [H], w2: {W2}, b2: [O]}}"},
    ),
    "rmsnorm_linear": (
        "rstd = 1 / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)\nn = x * rstd * g\ny = n @ w.T",
        "y = F.rms_norm(x, [H], g, eps) @ w.T",
        {
            "inputs": f"{{x: [B, H], g: [H], w: {W2}}}",
            "outputs": "{y: [B, O]}",
            "shape": "{B: 8192, H: 1024, O: 1024}",
            "scalars": "{eps: 1e-6}",
        },
    ),
    "gated": (
        "a = x @ w1.T\nb = x @ w3.T\nh = a / (1 + np.exp(-a)) * b\ny = h @ w2.T",
        "y = (F.silu(x @ w1.T) * (x @ w3.T)) @ w2.T",
        {
            **MLP,
            "inputs": f"{{x: [B, I], w1: {W1}, w3: {W1}, w2: {W2}}}",
            "shape": "{B: 8192, I: 1024, H: 2816, O: 1024}",
        },
    ),
    "split": (
        "z = x @ w.T + c\na, b = np.split(z, 2, axis=-1)\ny = np.tanh(a) * b",
        "a, b = (x @ w.T + c).chunk(2, -1)\ny = a.tanh() * b",
        {"inputs": "{x: [B, I], w: [2*H, I], c: [2*H]}", "outputs": "{y: [B, H]}", "shape": "{B: 64, I: 32, H: 16}"},
    ),
    "rotary": (
        "y = x * np.cos(w) + np.concatenate([-x[:, H:], x[:, :H]], axis=1) * np.sin(w)",
        "y = x * w.cos() + torch.cat([-x[:, H:], x[:, :H]], 1) * w.sin()",
        {**ROWS, "inputs": "{x: [B, 2*H], w: [2*H]}", "outputs": "{y: [B, 2*H]}"},
    ),
    "layernorm": (
        "c = x - x.mean(1, keepdims=True)\nstd = np.sqrt(x.var(1, keepdims=True) + 1e-5)\ny = c / std * w",
        "y = F.layer_norm(x, [H], w)",
        ROWS,
    ),
    "softmax": (
        "e = np.exp(x * w - (x * w).max(axis=1, keepdims=True))\ny = e / e.sum(axis=1, keepdims=True)",
        "y = (x * w).softmax(1)",
        ROWS,
    ),
    "cross_entropy": (
        "m = x.max(axis=1)\nlse = m + np.log(np.exp(x - m[:, None]).sum(axis=1))\n"
        "y = (lse - x[np.arange(B), labels]).mean()",
        "y = F.cross_entropy(x, labels)",
        {**ROWS, "inputs": f"{{x: [B, H], {LABELS}}}", "outputs": "{y: []}"},
    ),
    "extremes": (
        "y = x.max(axis=1) + np.clip(x * w, -1, 1).min(axis=1) + np.tanh(x).prod(axis=1)\nv = np.maximum(x, w).T",
        "y = x.amax(1) + (x * w).clamp(-1, 1).amin(1) + x.tanh().prod(1)\nv = torch.maximum(x, w).T",
        {**ROWS, "outputs": "{y: [B], v: [H, B]}"},
    ),
    "attention": (
        "q = (x @ w.T).reshape(B, T, 2, D).transpose(0, 2, 1, 3)\n"
        "s = np.where(np.tril(np.ones((T, T))) > 0, q @ q.swapaxes(-1, -2) / np.sqrt(D), -np.inf)\n"
        "e = np.exp(s - s.max(axis=-1, keepdims=True))\n"
        "y = x + (e / e.sum(axis=-1, keepdims=True) @ q).transpose(0, 2, 1, 3).reshape(B, T, 2 * D)",
        "q = (x @ w.T).reshape(B, T, 2, D).transpose(1, 2)\n"
        "y = x + F.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).reshape(B, T, 2 * D)",
        {
            "inputs": "{x: [B, T, 2*D], w: {shape: [2*D, 2*D], scale: 0.1}}",
            "outputs": "{y: [B, T, 2*D]}",
            "shape": "{B: 4, T: 64, D: 32}",
        },
    ),
    "embedding": (
        "y = table[labels] * w",
        "y = table[labels] * w",
        {**ROWS, "inputs": f"{{table: [H, H], {LABELS}, w: [1, H]}}"},
    ),
    "functions": (
        "p = 1 + x * x\nt = np.tanh(x) / 2\n"
        "y = np.sin(x) * np.cos(w) + np.tan(t) + np.sinh(t) + np.cosh(t) + np.arcsin(t) - np.arccos(t) + np.arctan(x)\n"
        "y += np.arcsinh(x) + np.arctanh(t) + np.arccosh(1 + p) + np.hypot(x, w) + np.arctan2(x, w) + abs(x)\n"
        "y += np.log(p) + np.log2(p) + np.log10(p) + np.exp2(t) + np.expm1(t) + np.cbrt(p) + p**1.7 + p ** np.tanh(w)\n"
        "y += np.logaddexp(x, w) + np.copysign(x, w) + x % (1 + w * w) + np.fmod(x, 1 + w * w) + np.floor(x) + w / p",
        "p = 1 + x * x\nt = x.tanh() / 2\n"
        "y = x.sin() * w.cos() + t.tan() + t.sinh() + t.cosh() + t.asin() - t.acos() + x.atan()\n"
        "y = y + x.asinh() + t.atanh() + (1 + p).acosh() + x.hypot(w) + x.atan2(w) + x.abs()\n"
        "y = y + p.log() + p.log2() + p.log10() + t.exp2() + t.expm1() + p ** (1 / 3) + p**1.7 + p ** w.tanh()\n"
        "y = y + x.logaddexp(w) + x.copysign(w) + x % (1 + w * w) + x.fmod(1 + w * w) + x.floor() + w / p",
        ROWS,
    ),
}


def write_layer(folder, name, backward="true", **more):
    reference, _, fields = LAYERS[name]
    return write_task(folder, reference, **{"dtype": "bfloat16", "backward": backward, **fields, **more})
