"""NumPy for cumulative operators, and for the indices of extremes."""

from kforge.compiler.frontend.torch.as_numpy import NumpyCode, Operands, over
from kforge.compiler.frontend.torch.code import Text

_FUNCTIONS = {"cumsum": "cumsum", "cumprod": "cumprod", "logcumsumexp": "logaddexp.accumulate"}
_FUNCTIONS |= {"cummax": "maximum.accumulate", "cummin": "minimum.accumulate"}


class ScanCode(NumpyCode):
    def _write_cumsum(self, o: Operands) -> str:
        given, dtype = o["x"].meta["val"], o.get("dtype")
        self._require(given.ndim and (dtype is None or dtype.is_floating_point >= given.is_floating_point()))
        widens = dtype is not None and dtype.is_floating_point and not given.is_floating_point()
        return f"np.{_FUNCTIONS[self._name]}({self.text(o['x'])}{'.astype(np.float64)' * widens}, axis={o['dim']})"

    _write_cumprod = _write_logcumsumexp = _write_cumsum

    def _write_cummax(self, o: Operands) -> Text:
        """Its index is the last of the tied ones."""
        x, dim, shape = self.named(o["x"]), o["dim"], self.axes.shape(o["x"])
        values = self.let(self._name, self._write_cumsum(o))
        after = len(shape) - 1 - dim % len(shape)
        place = f"np.arange({shape[dim]})" + f"[:{', None' * after}]" * bool(after)
        return [values, f"np.maximum.accumulate(np.where(({x} == {values}) | np.isnan({x}), {place}, 0), axis={dim})"]

    _write_cummin = _write_cummax

    def _write_argmax(self, o: Operands) -> str:
        self._require(o["x"].meta["val"].ndim)
        return f"{self.text(o['x'])}.{self._name}({over(o['dim'], o['keepdim'])})"

    _write_argmin = _write_argmax
