"""NumPy for batch and instance norms, with their running statistics."""

from kforge.compiler.frontend.torch.as_numpy import NumpyCode, Operands, over
from kforge.compiler.frontend.torch.capture import Node


class ChannelNormCode(NumpyCode):
    def _write_batch_norm(self, o: Operands) -> str:
        return self._by_statistics(o, [0, *range(2, o["x"].meta["val"].ndim)] if o["training"] else [])

    def _write_instance_norm(self, o: Operands) -> str:
        return self._by_statistics(o, list(range(2, o["x"].meta["val"].ndim)) if o["use_input_stats"] else [])

    def _by_statistics(self, o: Operands, axes: list[int]) -> str:
        """By those over the `axes`, or with none by the running ones."""

        def by_channel(vector: Node) -> str:
            return self._by_channel(vector, o["x"])

        eps = self.text(o["eps"])
        if axes:
            x = self.named(o["x"])
            mean = self.let("mean", f"{x}.mean({over(axes)})")
            centered = self.let("centered", f"{x} - {mean}")
            variance = self.let("variance", f"({centered} * {centered}).mean({over(axes)})")
            text = f"{centered} * {self.let('rstd', f'1 / np.sqrt({variance} + {eps})')}"
            self._track(o, axes, mean, variance)
        else:
            mean, variance = by_channel(o["running_mean"]), by_channel(o["running_var"])
            text = f"({self.text(o['x'])} - {mean}) / np.sqrt({variance} + {eps})"
        parts = (("*", o["weight"]), ("+", o["bias"]))
        return text + "".join(f" {sign} {by_channel(vector)}" for sign, vector in parts if vector is not None)

    def _track(self, o: Operands, axes: list[int], mean: str, variance: str) -> None:
        """The running variance is the unbiased one. Instances are averaged."""
        shape, momentum = self.axes.shape(o["x"]), self.text(o["momentum"])
        count = " * ".join(f"({shape[axis]})" for axis in axes)
        others = over([0, *range(2, len(shape))], keep=False)
        for name, own, factor in (
            ("running_mean", mean, ""),
            ("running_var", variance, f" * ({count} / ({count} - 1))"),
        ):
            if (running := o[name]) is not None:
                update = f"(1 - {momentum}) * {self.text(running)} + {momentum} * {own}.mean({others}){factor}"
                self._texts[running] = self.let(name, update)
