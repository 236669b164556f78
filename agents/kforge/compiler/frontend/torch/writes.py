"""NumPy for in-place operators. The text never changes an array that has been read, so it renews each view by name."""

import torch

from kforge.compiler.frontend.torch.as_numpy import NumpyCode, Operands
from kforge.compiler.frontend.torch.capture import Node, operands_of, operator_of, shares_memory, targets_of
from kforge.compiler.frontend.torch.code import Text
from kforge.compiler.frontend.torch.errors import Unreadable

_IN_ORDER = {*"view _unsafe_view reshape flatten unflatten squeeze unsqueeze view_as reshape_as".split()}
_IN_ORDER |= {*"to type_as contiguous alias detach dropout feature_dropout lift_fresh".split()}
_PARTS = {"slice", "select", "narrow"}
_SPLITS = {"chunk", "split", "split_with_sizes", "unbind"}
_OWN_INVERSES = {*"t numpy_T mT transpose swapaxes swapdims".split()}


class WriteCode(NumpyCode):
    def _write_fill(self, o: Operands) -> str:
        value = o.get("value", 0)
        is_float = self._node.meta["val"].is_floating_point()
        kind = "np.float64" if is_float else "bool" if self._node.meta["val"].dtype == torch.bool else "np.int64"
        return f"np.full([{', '.join(self.axes.shape(self._node))}], {self.text(value)}, {kind})"

    _write_zero = _write_empty = _write_empty_like = _write_new_empty = _write_fill

    def _write_index_put(self, o: Operands) -> str:
        """Only `x[mask] = number`."""
        (mask, *others), x = o["indices"], o["x"].meta["val"]
        self._require(not (others or o["accumulate"] or o["values"].meta["val"].ndim))
        self._require(mask is not None and mask.meta["val"].dtype == torch.bool)
        trailing = x.ndim - mask.meta["val"].ndim
        spread = self.text(mask) + f"[...{', None' * trailing}]" * bool(trailing)
        return f"np.where({spread}, {self.text(o['values'])}, {self.text(o['x'])})"

    def _step(self, node: Node) -> Text:
        """The graph gives later readers of the very tensor a new node, but not those of its base or of other views."""
        text = super()._step(node)
        if not (isinstance(text, str) and (stale := self._stale_after(node))):
            return text
        name = self.let("written", text)
        base, whole = self._written_back(targets_of(node)[0], name)
        self._texts[base], renewed = whole, {base}
        for each in stale:
            self._renew(each, renewed)
        return name

    def _stale_after(self, write: Node) -> list[Node]:
        """The earlier tensors in the memory that it writes to which are read afterwards."""
        if not targets_of(write):
            return []
        steps = self.program.steps
        at = steps.index(write)
        readers = (x for x in steps[at + 1 :] if not isinstance(x.meta.get("val"), torch.SymInt))
        read = {*self.program.results, *(each for reader in readers for each in reader.all_input_nodes)}
        earlier = (*self.program.inputs, *self.program.constants, *steps[:at])
        return [each for each in earlier if each in read and shares_memory(each, write)]

    def _written_back(self, view: Node, values: str) -> tuple[Node, str]:
        """The tensor that owns the memory, and the name of its values once `view` has these."""
        while parent := self._parent(view):
            name, shape = operator_of(view).removesuffix("_"), self.axes.shape(view)
            is_piece = name == "getitem" and operator_of(parent) in _SPLITS
            if is_piece or (name in _PARTS and shape != self.axes.shape(parent)):
                parent = parent.args[0] if is_piece else parent
                self._texts[parent] = whole = self.let("updated", f"{self._current(parent)}.copy()")
                self._renew(view, {parent})
                self._assign(str(self._texts[view]), values)
                values = whole
            elif name in _OWN_INVERSES:
                self._texts[parent] = values
                values = self.let("updated", str(super()._step(view)))
            elif name == "permute":
                order = [axis % len(shape) for axis in operands_of(view)["dims"]]
                values = self.let("updated", f"{values}.transpose({sorted(range(len(order)), key=order.__getitem__)})")
            elif name in _IN_ORDER | _PARTS:
                if (sizes := self.axes.shape(parent)) != shape:
                    values = self.let("updated", f"{values}.reshape({', '.join(sizes) or '()'})")
            elif not targets_of(view):
                raise Unreadable(f"it writes to a tensor through `{name}`, which is not covered")
            view = parent
        return view, values

    def _current(self, node: Node) -> str:
        """Its text now. Where nothing reads a view after a write, that write has not renewed it."""
        base = node
        while parent := self._parent(base):
            base = parent
        self._renew(node, {base})
        return self.text(node)

    def _renew(self, node: Node, renewed: set[Node]) -> None:
        if node in renewed:
            return
        if not (parent := self._parent(node)):
            raise Unreadable("it writes to memory that two of its tensors share")
        self._renew(parent, renewed)
        self._texts[node] = self._texts[parent] if targets_of(node) else super()._step(node)
        renewed.add(node)

    def _parent(self, node: Node) -> Node | None:
        """The operand whose memory it lies in. A write after which no earlier tensor is read owns that memory."""
        if targets_of(node) and not self._stale_after(node):
            return None
        return next((each for each in (*targets_of(node), *node.all_input_nodes) if shares_memory(each, node)), None)
