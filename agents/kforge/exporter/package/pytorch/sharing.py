"""Holds a module against the task of the drop-in that is to stand for it."""

import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .export import Export
from .growth import Growth
from .habits import reached, run_peer
from .launcher import Tensor
from .samples import Draw, Samples
from .settings import noting_uses, settings_of
from .signature import Signature
from .stand_ins import Differs, in_float64, standing_in, without_chance
from .traces import Answering, Recorder, Trace, trace
from .truth import WITH_CONSTANTS, Truth, gap

Sizes = Mapping[str, int]
Modes = Mapping[str, bool]

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Small values show an epsilon, and large ones a clamp.
_DRAWS = (Draw(unit=True), Draw(1e-3), Draw(1e-6), Draw(1e-3, 1e-3), Draw(1e-3, 1e-6), Draw(30), Draw(1e4))
_TOLERANCE = 1e-9


def vet(export: Export, original: Any) -> dict[str, Tensor]:
    """Its parameters and buffers by key. Raises `ValueError` for what shows without running it."""
    if not isinstance(original, torch.nn.Module):
        raise TypeError(f"the original must be a module, and is a {type(original).__name__}")
    module, kind = export.interface["module"], type(original).__name__
    tensors = dict(original.named_parameters(remove_duplicate=False))
    tensors |= original.named_buffers(remove_duplicate=False)
    keys = module["parameters"] | module["buffers"]
    attributes = ((path, *each) for path, part in original.named_modules() for each in vars(part).items())
    plain = {f"{path}.{name}".lstrip("."): x for path, name, x in attributes if isinstance(x, torch.Tensor)}
    tensors |= {keys[name]: plain[keys[name]] for name in module["non_persistent"] if keys[name] in plain}
    for key in (key for key in keys.values() if key not in tensors):
        path, dot, leaf = key.rpartition(".")
        if any(each.startswith(f"{path}{dot}parametrizations.{leaf}.") for each in tensors):
            raise ValueError(f"this {kind} has a parametrization on {key}, which the drop-in would not apply")
        raise ValueError(f"this {kind} has no {key}, which {module['name']} needs")
    for key, name in module["tied"].items():
        if tensors.get(key) is not tensors[keys[name]]:
            raise ValueError(f"this {kind} does not tie {key} to {keys[name]}, as {module['name']} does")
    for path, part in original.named_modules():
        # Those of weight_norm and the like work a weight out, and its values show whether the task does so too.
        hooks = [x for name in HOOKS for x in getattr(part, name).values() if ".nn.utils." not in type(x).__module__]
        if hooks:
            raise ValueError(f"this {kind} has a hook{f' on `{path}`' * bool(path)}, which the drop-in would not run")
    return tensors


class Comparison:
    """Both run in float64, at the sizes of the module's tensors. `tensors` are what `vet` gave."""

    def __init__(self, export: Export, original: Any, tensors: Mapping[str, Tensor]) -> None:
        self._export, self._module, self._original, self._held = export, export.interface["module"], original, tensors
        self._signature, parts = Signature(self._module), list(original.modules())
        values = [*tensors.values(), *(value for part in parts for value in vars(part).values())]
        gpus = [each.device for each in values if isinstance(each, torch.Tensor) and each.is_cuda]
        # On a GPU, an index that only the task allows would end the process's use of it.
        has_indices = not all(export.forward.dtypes[name].is_floating_point for name in self._module["arguments"])
        self._device = gpus[0] if gpus and not has_indices else torch.device("cpu")
        self._settings = {value for value in values if type(value) is int}
        self._traces: dict[tuple[Any, ...], Trace | None] = {}
        self._tasks_traces: dict[tuple[int, ...], Trace] = {}

    def modes(self) -> dict[str, bool]:
        """The `training` of each submodule whose mode matters. Raises `ValueError` unless the two agree."""
        refusal = f"{self._module['name']} cannot stand for this {type(self._original).__name__}"
        now = {path: part.training for path, part in self._original.named_modules()}
        with in_float64(self._device):
            try:
                self._samples = Samples(self._export, self._held, self._device, self._settings)
            except ValueError as error:
                raise ValueError(f"{refusal}: {error}") from None
            self._truth = Truth(self._export, self._samples)
            try:
                sizes = self._compare()
            except Differs as cause:
                for training, mode in ((False, "evaluation"), (True, "training")):
                    other = dict.fromkeys(now, training)
                    if other != now and self._agrees_all_through(other):
                        raise ValueError(f"{refusal}, which {cause}. The kernels compute its {mode} mode") from None
                raise ValueError(f"{refusal}, which {cause}. Read this one with `kforge init --from`") from None
            held = self._tasks_modes(now, refusal)
            # A `train` of its own may do anything, such as merging an adapter.
            held |= {path: now[path] for path in now if _has_own_train(self._original.get_submodule(path))}
            if self._are_free(now, held):
                return held
            held |= {path: own for path, own in now.items() if not self._agrees(sizes, {path: not own})}
            return held if self._are_free(now, held) else now

    def settings(self) -> list[tuple[str, Any, str, Any]]:
        """Each plain attribute that `forward` reads and does not write: its key, its owner, its name and its value."""
        read, written = set[tuple[int, str]](), set[tuple[int, str]]()
        is_known = self._traced(self._samples.small, {}, False, noting_uses(self._original, read, written))
        return [
            (f"{path}.{name}".lstrip("."), part, name, value)
            for path, part in self._original.named_modules()
            for name, value in settings_of(part).items()
            if value is not ... and (not is_known or (id(part), name) in read - written)
        ]

    def _tasks_modes(self, now: Modes, refusal: str) -> dict[str, bool]:
        """Those that `init` found from the operators, and so for values that no draw has."""
        read = {path: mode == "train" for path, mode in self._module["modes"].items() if path in now}
        for path in (path for path in read if read[path] != now[path]):
            if not self._runs_alike({path: read[path]}):
                part, mode = f"`{path}` in" if path else "it in", "training" if read[path] else "evaluation"
                raise ValueError(f"{refusal}, which runs other operators with {part} {mode} mode, as it was read")
        return {path: training for path, training in read.items() if training == now[path]}

    def _are_free(self, now: Modes, held: Modes) -> bool:
        """Whether the submodules that are not `held` may be in either mode."""
        others = [{**dict.fromkeys(now, training), **held} for training in (True, False)]
        return all(self._runs_alike(each) and self._agrees_all_through(each) for each in others if each != now)

    def _runs_alike(self, modes: Modes) -> bool:
        own, other = (self._trace(self._samples.small, each) for each in ({}, modes))
        return own is None or own == other

    def _compare(self, modes: Modes | None = None) -> Sizes:
        """Gives the sizes that most draws had."""
        samples, modes = self._samples, modes or {}
        try:
            sizes, shown = samples.small, self._once(samples.small, Draw(), modes, gradients=True)
        except _Fails:  # it may take no other sizes than those that it was read at
            sizes, shown = samples.long, False
        if samples.long != samples.small or not shown:
            shown |= self._once(samples.long, Draw(), modes, gradients=True)
        own = self._trace(sizes, modes)
        for draw in (*_DRAWS, *samples.beyond(sizes, own.numbers if own else ())):
            shown |= self._once(sizes, draw, modes)
        if not shown:
            raise Differs("gives no finite values on random inputs, so the two cannot be compared")
        if self._truth.rounds and not (own and own.casts == self._tasks_trace(sizes).casts):
            raise Differs("does not round to the same types as the module that was read")
        batch = self._export.interface["batch"]
        for folded in (False, True) if batch and batch["many"] else (False,):
            growth = Growth(samples, functools.partial(self._trace, modes=modes, folded=folded), self._tasks_trace)
            for each in itertools.chain([sizes] if folded else [], growth.doubtful()):
                try:
                    with contextlib.suppress(_Fails):
                        self._once(each, Draw(), modes, gradients=not folded, folded=folded)
                except Differs as cause:
                    at = ", ".join(f"{name}={each[name]}" for name in samples.free)
                    raise Differs(f"at {at} {cause}" if at else str(cause)) from None
        return sizes

    def _agrees(self, sizes: Sizes, modes: Modes) -> bool:
        try:
            draws = (Draw(), Draw(unit=True))
            return self._runs_alike(modes) and any(self._once(sizes, each, modes) for each in draws)
        except Differs:
            return False

    def _agrees_all_through(self, modes: Modes) -> bool:
        try:
            return bool(self._compare(modes))
        except Differs:
            return False

    def _once(self, sizes: Sizes, draw: Draw, modes: Modes, gradients: bool = False, folded: bool = False) -> bool:
        """Whether the draw showed anything. With `folded`, the module gets the batch as two axes."""
        state = self._samples.state(draw)
        inputs = self._samples.inputs(sizes, state, draw)
        try:
            truths = self._truth.outputs(sizes, inputs)
        except (RuntimeError, ValueError, IndexError):  # the draw is out of its domain
            return False
        found = self._results(inputs, state, modes, folded, self._trace(sizes, modes, folded))
        wanted = [truths[name] for name in (*self._module["results"], *self._module["updated"].values())]
        if len(found) != len(wanted):
            raise Differs(f"returns another number of results than {len(self._module['results'])}")
        keys, own = list(self._held), {id(each) for each in inputs.values()}
        for place in reached(found, [state[id(x)] for x in self._held.values()]):
            if id(state[id(self._held[keys[place]])]) not in own:
                raise Differs(f"reads {keys[place]}, a parameter that the kernels lack")
        is_exact = self._truth.peer and not any(word in self._truth.peer for word in ("torch.full(", "torch.tensor("))
        tolerance = _TOLERANCE if is_exact else WITH_CONSTANTS
        for values, truth in zip(found, wanted, strict=True):
            if values.shape != truth.shape and not (folded and values.numel() == truth.numel()):
                raise Differs(f"gives the shape {list(values.shape)}, where the kernels give {list(truth.shape)}")
            if (apart := gap(values.reshape(truth.shape), truth)) > tolerance:
                hint = "a size that a constant follows from, an `eps`, a submodule or a mode may differ"
                raise Differs(
                    f"gives other values than the module that was read, by {apart:.2g} of the largest: {hint}"
                )
        if gradients and self._truth.peer and self._module["derived"]:
            self._compare_gradients(inputs, found, wanted)
        return any(bool(each.isfinite().any()) for each in wanted)

    def _compare_gradients(self, inputs: Mapping[str, Tensor], *sides: Sequence[Tensor]) -> None:
        leaves = {name: inputs[name] for name in self._module["trained"] if inputs[name].requires_grad}
        weights, found = [self._samples.normal(each.shape) for each in sides[0]], []
        for results in sides if leaves else ():
            loss = sum((each * weight).sum() for each, weight in zip(results, weights, strict=True))
            loss = loss + 0 * next(iter(leaves.values())).sum()  # or one that reaches no leaf would be refused
            found.append(torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True))
        # One that cancels to zero is all rounding.
        floor = (
            1e-6 * max((float(each.nan_to_num(0, 0, 0).abs().max()) for each in found[1]), default=0) if found else 0
        )
        for name, values, truth in zip(leaves, *found, strict=False):
            if gap(values, truth, floor) > WITH_CONSTANTS:
                raise Differs(
                    f"gives {self._module['parameters'].get(name, name)} another gradient than the kernels do"
                )

    def _trace(self, sizes: Sizes, modes: Modes, folded: bool = False) -> Trace | None:
        if (key := (*sizes.values(), *modes.items(), folded)) not in self._traces:
            self._traces[key] = self._traced(sizes, modes, folded, contextlib.nullcontext())
        return self._traces[key]

    def _traced(self, sizes: Sizes, modes: Modes, folded: bool, noting: Any) -> Trace | None:
        def run(recorder: Recorder) -> list[Tensor]:
            inputs, state = self._samples.blanks(sizes, recorder)
            arguments = self._arguments(inputs, folded, recorder.recording())
            with standing_in(self._original, state, modes), noting, recorder.recording():
                returned = self._signature.call(self._original, arguments)
            return [
                *filter(torch.is_tensor, tree_leaves(returned)),
                *(arguments.get(name, inputs[name]) for name in self._module["updated"]),
            ]

        with contextlib.suppress(Differs), without_chance(torch.device("cpu")):
            return trace(run)
        return None

    def _tasks_trace(self, sizes: Sizes) -> Trace:
        """Without a `peer` that runs, it has only the numbers of the reference's text."""

        def run(recorder: Recorder) -> list[Tensor]:
            inputs, _ = self._samples.blanks(sizes, recorder)
            inputs |= self._arguments(inputs, False, recorder.recording())
            with recorder.recording():
                names = run_peer(self._truth.peer or "", {**sizes, **self._export.forward.scalars}, inputs)
            return [names[name] for name in self._export.interface["results"]]

        if (key := tuple(sizes.values())) not in self._tasks_traces:
            written = map(float, re.findall(r"(?<![\w.])\d+\.?\d*(?:e[-+]?\d+)?", self._module["reference"] or ""))
            self._tasks_traces[key] = trace(run) or Trace((), Counter(written), 0, 0, ())
        return self._tasks_traces[key]

    def _arguments(self, inputs: Mapping[str, Tensor], folded: bool, inside: Any) -> dict[str, Tensor]:
        with inside:
            arguments = {name: inputs[name].clone() for name in self._module["arguments"]}
        for name in self._export.forward.layout.batched & arguments.keys() if folded else ():
            rows = len(arguments[name])
            arguments[name] = arguments[name].unflatten(0, (2 - rows % 2, -1))
        return arguments

    def _results(
        self, inputs: Mapping[str, Tensor], state: Mapping[int, Tensor], modes: Modes, folded: bool, typed: Trace | None
    ) -> Any:
        """What the module returns, and then the tensors that it is meant to update."""
        arguments = self._arguments(inputs, folded, contextlib.nullcontext())
        keys = {key: state[id(tensor)] for key, tensor in self._held.items()}
        versions = {name: each._version for name, each in (arguments | keys).items()}
        with without_chance(self._device), standing_in(self._original, state, modes):
            try:
                with Answering(typed.types) if typed and typed.types else contextlib.nullcontext():
                    returned = self._signature.call(self._original, arguments)
            except Exception as error:
                raise _Fails(f"fails on the task's inputs ({type(error).__name__}: {error})") from None
        updated = [arguments.get(name, inputs[name]) for name in self._module["updated"]]
        for name, each in (arguments | keys).items():
            if each._version != versions[name] and not any(each is other for other in updated):
                raise Differs(f"changes {name} in place, as the kernels do not")
        if (results := self._signature.results(returned)) is None:
            raise Differs(f"does not return its results as {self._module['returns']}")
        if not all(isinstance(each, torch.Tensor) for each in results):
            raise Differs("returns something else than tensors")
        return [*results, *updated]


class _Fails(Differs):
    """The module raises."""


def _has_own_train(part: Any) -> bool:
    return type(part).train is not torch.nn.Module.train
