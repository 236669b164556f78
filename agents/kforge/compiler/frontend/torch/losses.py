"""NumPy for the losses that compare values element by element, and for distances between rows."""

from kforge.compiler.frontend.torch.as_numpy import NumpyCode, Operands, over

REDUCED = ("", ".mean()", ".sum()")  # by a loss's `reduction`


class LossCode(NumpyCode):
    def _loss(self, terms: str, o: Operands) -> str:
        weighted = f"({terms}) * {self.text(o['weight'])}" if o.get("weight") is not None else terms
        return f"({weighted}){REDUCED[int(o['reduction'])]}"

    def _error(self, o: Operands) -> str:
        return self.let("error", self._fill("{x} - {target}", o))

    def _write_l1_loss(self, o: Operands) -> str:
        return self._loss(self._magnitude(self._error(o)), o)

    def _write_smooth_l1_loss(self, o: Operands) -> str:
        if not (beta := o["beta"]):
            return self._write_l1_loss(o)
        e = self._error(o)
        return self._loss(
            f"np.where(np.abs({e}) < {beta!r}, {0.5 / beta!r} * {e} * {e}, np.abs({e}) - {beta / 2!r})", o
        )

    def _write_huber_loss(self, o: Operands) -> str:
        e, delta = self._error(o), o["delta"]
        far = f"{delta!r} * (np.abs({e}) - {delta / 2!r})"
        return self._loss(f"np.where(np.abs({e}) < {delta!r}, 0.5 * {e} * {e}, {far})", o)

    def _write_kl_div(self, o: Operands) -> str:
        """A target of 0 has no entropy."""
        plain = "{target} * np.log(np.where({target} == 0, 1, {target})) - {target} * {x}"
        return self._loss(self._fill("np.exp({target}) * ({target} - {x})" if o["log_target"] else plain, o), o)

    def _write_binary_cross_entropy(self, o: Operands) -> str:
        terms = "({target} - 1) * np.maximum(np.log1p(-{x}), -100) - {target} * np.maximum(np.log({x}), -100)"
        return self._loss(self._fill(terms, o), o)

    def _write_binary_cross_entropy_with_logits(self, o: Operands) -> str:
        weight = "(1 + ({pos_weight} - 1) * {target}) * " * (o["pos_weight"] is not None)
        return self._loss(self._fill(f"(1 - {{target}}) * {{x}} + {weight}np.logaddexp(-{{x}}, 0)", o), o)

    def _write_soft_margin_loss(self, o: Operands) -> str:
        return self._loss(self._fill("np.log1p(np.exp(-{x} * {target}))", o), o)

    def _write_poisson_nll_loss(self, o: Operands) -> str:
        self._require(not o["full"])
        terms = "np.exp({x}) - {target} * {x}" if o["log_input"] else "{x} - {target} * np.log({x} + {eps})"
        return self._loss(self._fill(terms, o), o)

    def _soft_loss(self, logs: str, o: Operands) -> str:
        """A cross entropy with a probability for each class."""
        target, (_, classes, *rest) = self.text(o["target"]), self.axes.shape(o["x"])
        if smoothing := o["label_smoothing"]:
            target = f"({1 - smoothing!r} * {target} + {smoothing!r} / ({classes}))"
        if o["weight"] is not None:
            target += f" * {self.text(o['weight'])}" + f"[:{', None' * len(rest)}]" * bool(rest)
        return self._loss(f"-({logs} * {target}).sum(axis=1)", o | {"weight": None})

    # ---- Margins

    def _write_hinge_embedding_loss(self, o: Operands) -> str:
        x, target = self.named(o["x"]), self.named(o["target"])
        hinge = self._at_least(self._fill("{margin} - {x}", o), 0)
        return self._loss(f"np.where({target} != 1, {hinge}, 0) + np.where({target} != -1, {x}, 0)", o)

    def _write_margin_ranking_loss(self, o: Operands) -> str:
        return self._loss(self._at_least(self._fill("{margin} - {target} * ({input1} - {input2})", o), 0), o)

    def _write_multi_margin_loss(self, o: Operands) -> str:
        self._require(o["x"].meta["val"].ndim == 2 and o["weight"] is None)
        (rows, classes), x, label = self.axes.shape(o["x"]), self.named(o["x"]), self.named(o["target"])
        gap = self.let("gap", f"{self.text(o['margin'])} - {x}[np.arange({rows}), {label}][:, None] + {x}")
        counts = f"({gap} > 0) & (np.arange({classes}) != {label}[:, None])"
        return self._loss(f"np.where({counts}, {gap}{' ** 2' * (o['p'] == 2)}, 0).mean(axis=1)", o)

    def _write_triplet_margin_loss(self, o: Operands) -> str:
        anchor, positive, negative = (self.named(o[each]) for each in ("anchor", "positive", "negative"))
        near, far = (self.let("distance", self._distance(anchor, other, o)) for other in (positive, negative))
        if o["swap"]:  # a tie shares the gradient
            other = self.let("distance", self._distance(positive, negative, o))
            far = f"np.where({far} == {other}, ({far} + {other}) / 2, np.minimum({far}, {other}))"
        return self._loss(self._at_least(f"{self.text(o['margin'])} + {near} - {far}", 0), o)

    def _write_cosine_embedding_loss(self, o: Operands) -> str:
        a, b, target = (self.named(o[each]) for each in ("input1", "input2", "target"))
        squares = " * ".join(f"(({each} * {each}).sum(axis=-1) + 1e-12)" for each in (a, b))
        cosine = self.let("cosine", f"({a} * {b}).sum(axis=-1) / np.sqrt({squares})")
        apart = self._at_least(f"{cosine} - {self.text(o['margin'])}", 0)
        return self._loss(f"np.where({target} == 1, 1 - {cosine}, 0) + np.where({target} == -1, {apart}, 0)", o)

    # ---- Distances

    def _distance(self, a: str, b: str, o: Operands) -> str:
        self._require(o["p"] in (1, 2))
        gap, axes = self.let("gap", f"{a} - {b} + {self.text(o['eps'])}"), over(-1, o.get("keepdim", False))
        return f"{self._magnitude(gap)}.sum({axes})" if o["p"] == 1 else self._root(f"({gap} * {gap}).sum({axes})")

    def _write_pairwise_distance(self, o: Operands) -> str:
        return self._distance(self.text(o["x1"]), self.text(o["x2"]), o)

    def _write_cosine_similarity(self, o: Operands) -> str:
        """One pass finds the product and both norms."""
        shapes, (a, b) = [self.axes.shape(o[each]) for each in ("x1", "x2")], map(self.named, (o["x1"], o["x2"]))
        rank = max(map(len, shapes))
        self._require(rank)
        axis = o["dim"] % rank - rank
        self._require(all(len(shape) >= -axis for shape in shapes) and shapes[0][axis] == shapes[1][axis])
        norms = (self._at_least(self._root(f"({x} * {x}).sum(axis={axis})"), o["eps"]) for x in (a, b))
        return f"({a} * {b}).sum(axis={axis}) / ({' * '.join(norms)})"
