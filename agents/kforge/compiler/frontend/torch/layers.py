"""NumPy for the operators that are several steps: softmaxes, norms, attention and losses."""

from collections.abc import Callable

import torch

from kforge.compiler.frontend.torch.as_numpy import Operands, over
from kforge.compiler.frontend.torch.assorted import FORMULAS, AssortedCode
from kforge.compiler.frontend.torch.capture import Node
from kforge.compiler.frontend.torch.cells import CellCode
from kforge.compiler.frontend.torch.channel_norms import ChannelNormCode
from kforge.compiler.frontend.torch.losses import REDUCED, LossCode
from kforge.compiler.frontend.torch.resampling import ResamplingCode
from kforge.compiler.frontend.torch.scans import ScanCode
from kforge.compiler.frontend.torch.writes import WriteCode


class LayerCode(ResamplingCode, ChannelNormCode, AssortedCode, CellCode, LossCode, ScanCode, WriteCode):
    formulas = ResamplingCode.formulas | FORMULAS

    def _write_softmax(self, o: Operands) -> str:
        """Where it may be attention's, the rows' totals get names, so that a pair can save them."""
        x, axis = self.named(o["x"]), over(o["dim"])

        def total(name: str, text: str) -> str:
            return self.let(name, text) if o["x"].meta["val"].ndim > 2 else text

        e = self.let("e", f"np.exp({x} - {total('peak', f'{x}.max({axis})')})")
        return f"{e} / {total('total', f'{e}.sum({axis})')}"

    def _write_log_softmax(self, o: Operands) -> str:
        x = self.named(o["x"])
        shifted = self.let("shifted", f"{x} - {x}.max({over(o['dim'])})")
        return f"{shifted} - np.log(np.exp({shifted}).sum({over(o['dim'])}))"

    def _write_logsumexp(self, o: Operands) -> str:
        x = self.named(o["x"])
        peak = self.let("peak", f"{x}.max({over(o['dim'])})")
        peak = self.let("shift", f"np.where(np.isinf({peak}), 0, {peak})")
        kept = f"{peak} + np.log(np.exp({x} - {peak}).sum({over(o['dim'])}))"
        return kept if o["keepdim"] else f"({kept}).reshape({', '.join(self.axes.shape(self._node)) or '()'})"

    def _write_rms_norm(self, o: Operands) -> str:
        self._require(o["eps"] is not None)
        x, axes = self.named(o["x"]), over(list(range(-len(o["normalized_shape"]), 0)))
        rstd = self.let("rstd", f"1 / np.sqrt(({x} * {x}).mean({axes}) + {self.text(o['eps'])})")
        return self._affine(f"{x} * {rstd}", o, self.text)

    def _write_layer_norm(self, o: Operands) -> str:
        axes = list(range(-len(o["normalized_shape"]), 0))
        return self._affine(self._normalized(self.named(o["x"]), axes, o), o, self.text)

    def _write_group_norm(self, o: Operands) -> str:
        (rows, channels, *rest), count = self.axes.shape(o["x"]), o["num_groups"]
        each = self.axes.formula(o["x"].meta["val"].shape[1] // count)
        groups = self.let("groups", f"{self.text(o['x'])}.reshape({', '.join([rows, str(count), each, *rest])})")
        normalized = self._normalized(groups, list(range(2, len(rest) + 3)), o)
        text = f"({normalized}).reshape({', '.join([rows, channels, *rest])})"
        return self._affine(text, o, lambda vector: self._by_channel(vector, o["x"]))

    def _normalized(self, x: str, axes: list[int], o: Operands) -> str:
        centered = self.let("centered", f"{x} - {x}.mean({over(axes)})")
        rstd = self.let("rstd", f"1 / np.sqrt(({centered} * {centered}).mean({over(axes)}) + {self.text(o['eps'])})")
        return f"{centered} * {rstd}"

    def _affine(self, text: str, o: Operands, spell: Callable[[Node], str]) -> str:
        parts = (("*", o["weight"]), ("+", o.get("bias")))
        return text + "".join(f" {sign} {spell(vector)}" for sign, vector in parts if vector is not None)

    def _write_scaled_dot_product_attention(self, o: Operands) -> str:
        """A row whose scores are all -inf gives zeros, where a softmax gives NaN."""
        (*_, rows, width), columns = self.axes.shape(o["query"]), self.axes.shape(o["key"])[-2]
        query, key, value, mask = self._attention_operands(o)
        scale = f"/ np.sqrt({width})" if o["scale"] is None else f"* {self.text(o['scale'])}"
        scores = f"{query} @ {key}.swapaxes(-1, -2) {scale}"
        if o["is_causal"]:
            scores = f"np.where(np.arange({rows})[:, None] >= np.arange({columns}), {scores}, -np.inf)"
        if mask:
            is_bool = o["attn_mask"].meta["val"].dtype == torch.bool
            scores = f"np.where({mask}, {scores}, -np.inf)" if is_bool else f"{scores} + {mask}"
        scores = self.let("scores", scores)
        peak = self.let("peak", f"{scores}.max({over(-1)})")
        e = self.let("e", f"np.exp({scores} - np.where({peak} == -np.inf, 0, {peak}))")
        total = self.let("total", f"{e}.sum({over(-1)})")
        weights = self.let("weights", f"{e} / np.where({peak} == -np.inf, 1, {total})")
        result = f"{weights} @ {value}"
        return f"({result}).reshape({', '.join(self.axes.shape(self._node))})" if self._is_grouped(o) else result

    def _is_grouped(self, o: Operands) -> bool:
        return bool(o["enable_gqa"]) and self.axes.shape(o["query"])[-3] != self.axes.shape(o["key"])[-3]

    def _attention_operands(self, o: Operands) -> list[str]:
        """The query heads that share a key get an axis of their own, so that no key is repeated in memory."""
        operands = [o[name] for name in ("query", "key", "value", "attn_mask")]
        if not self._is_grouped(o):
            return ["" if each is None else self.text(each) for each in operands]
        heads, shared = (o[name].meta["val"].shape[-3] for name in ("query", "key"))
        groups = [self.axes.formula(shared), self.axes.quotient(heads, shared)]

        def grouped(x: Node) -> str:
            shape = self.axes.shape(x)
            if len(shape) < 3:
                return self.text(x)
            if shape[-3] != self.axes.formula(heads):
                return self.indexed(x, -2, "None")
            return f"{self.text(x)}.reshape({', '.join([*shape[:-3], *groups, *shape[-2:]])})"

        return ["" if each is None else grouped(each) for each in operands]

    def _write_mse_loss(self, o: Operands) -> str:
        return self._fill("(({x} - {target}) ** 2)" + REDUCED[o["reduction"]], o)

    def _write_cross_entropy_loss(self, o: Operands) -> str:
        self._require(o["x"].meta["val"].ndim > 1)
        return self._picked_loss(self.let("log_softmax", self._write_log_softmax(o | {"dim": 1})), o)

    def _write_nll_loss(self, o: Operands) -> str:
        self._require(o["x"].meta["val"].ndim > 1)
        return self._picked_loss(self.named(o["x"]), o)

    _write_nll_loss_nd = _write_nll_loss

    def _picked_loss(self, logs: str, o: Operands) -> str:
        """An ignored label adds nothing, and does not count in a mean. So the mean of none is NaN, with no gradient."""
        if o["target"].meta["val"].is_floating_point():
            return self._soft_loss(logs, o)
        rows, classes, *rest = self.axes.shape(o["x"])
        kept = self.let("kept", f"{self.named(o['target'])} != {self.text(o['ignore_index'])}")
        label = self.let("label", f"np.where({kept}, {self._unwrapped(o['target'], classes)}, 0)")
        if rest:
            picked = f"np.take_along_axis({logs}, {label}[:, None], axis=1)[:, 0]"
        else:
            picked = f"{logs}[np.arange({rows}), {label}]"
        counted = kept
        if o["weight"] is not None:
            weight = self.named(o["weight"])
            own = self.let("label_weight", f"{weight}[{label}]")
            picked, counted = f"({own} * {picked})", f"np.where({kept}, {own}, 0)"
            by_class = f"{weight}[:{', None' * len(rest)}]" if rest else weight
            logs = f"({logs} * {by_class})"
        if smoothing := o.get("label_smoothing"):
            picked = f"({1 - smoothing!r} * {picked} + {smoothing!r} * {logs}.mean(axis=1))"
        losses = f"np.where({kept}, -{picked}, 0)"
        if (reduction := REDUCED[int(o["reduction"])]) != ".mean()":
            return losses + reduction
        # As a weight of each row, the count is known before the backward pass goes over the logits.
        return f"({kept} / {counted}.sum() * {losses}).sum()"
