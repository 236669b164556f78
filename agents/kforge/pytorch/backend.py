"""The back end that torch.compile finds under the name `kforge`."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.exc import RestartAnalysis

from kforge.pytorch import inductor, ranks
from kforge.pytorch.faults import cause_of
from kforge.pytorch.inductor import Function, Lower
from kforge.pytorch.session import KEYWORDS, Session
from kforge.pytorch.steps import obstacle_in
from kforge.pytorch.tuning import Tuning
from kforge.roles.conversation import INTERRUPTED
from kforge_toolchain.errors import InputError

_sessions: dict[str, Session] = {}


class Compilers(NamedTuple):
    """`final` compiles the graph that the model will run, and `trial` one that is timed."""

    patches: Mapping[str, Any]
    final: Lower
    trial: Lower

    @classmethod
    def of(cls, patches: Mapping[str, Any], split: Callable[[Lower], Lower] | None = None) -> "Compilers":
        """A trial is of the whole graph, however the final one is `split`."""
        final = inductor.lowering(patches)
        return cls(patches, split(final) if split else final, inductor.trial_lowering(patches))


def wrapped(module: Any, keywords: dict[str, Any], dynamic: bool | None, fullgraph: bool, mode: str | None) -> Any:
    """It begins a new budget. The back end is the same for all, so like layers share their compiled code."""
    refuse_compiled(module)
    session = _sessions[_key(keywords)] = Session.of(keywords)
    session.name = name_of(module)
    options = keywords | inductor.settings(mode, {})
    return torch.compile(module, backend=backend, dynamic=dynamic, fullgraph=fullgraph, options=options)


def refuse_compiled(module: Any) -> None:
    if getattr(module, "_compiled_call_impl", None):
        raise InputError("the module's own `.compile()` keeps its graph from kforge; take that call out")


def name_of(module: Any) -> str:
    """For a folder."""
    inner = module.module if isinstance(module, torch.nn.parallel.DistributedDataParallel) else module
    return re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__), flags=re.ASCII)[:64] or "model"


def backend(
    module: Any,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    _split: Callable[[Lower], Lower] | None = None,
) -> Function:
    """`options` are the keywords of `kforge.compile`, and Inductor's. Graphs with the same ones share a budget."""
    keywords = {name: value for name, value in (options or {}).items() if name in KEYWORDS}
    patches = inductor.settings(mode, {name: value for name, value in (options or {}).items() if name not in KEYWORDS})
    if (key := _key(keywords)) not in _sessions:
        _sessions[key] = Session.of(keywords)
    return compiled(_sessions[key], Compilers.of(patches, _split), module, inputs)


backend.reset = _sessions.clear  # type: ignore[attr-defined]  # for torch.compiler.reset


def compiled(session: Session, compilers: Compilers, module: Any, inputs: Sequence[Any]) -> Function:
    """Whatever fails in kforge, the graph is Inductor's."""
    try:
        if function := _tuned(session, compilers, module, inputs):
            return function
    except RestartAnalysis:
        raise
    except KeyboardInterrupt:
        session.stopped(INTERRUPTED)
        raise
    except Exception as error:
        if session.ahead:
            raise
        session.stopped(cause_of(error))
        session.say(f"This graph is left to PyTorch: {cause_of(error)}")
    return compilers.final(module, inputs)


def _tuned(session: Session, compilers: Compilers, module: Any, inputs: Sequence[Any]) -> Function | None:
    device = _device_of(inputs)
    if not (machine := session.machine(device)) or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return None
    tuning = Tuning(session, machine, device, module, inputs, sorted(compilers.patches.items()))
    if not (tuning.regions or session.ahead):
        return None
    if obstacle := obstacle_in(module, inputs):
        session.say(f"This graph is left to PyTorch, as it cannot be tried: {obstacle}")
        return None
    is_new = tuning.structure not in session.structures or not tuning.regions
    # At other sizes a rank may compile alone, while the others wait for it in a collective.
    seconds = max(session.seconds_left, 0) if is_new or not ranks.are_several() else 0
    if getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False):
        seconds /= 2  # more graphs follow
    verdict, is_forced = tuning.verdict(), session.ahead and is_new
    has_work = seconds > 0 and (is_forced or not verdict or verdict.leaves_work(session.coder, session.minutes))
    meeting = ranks.meeting(tuning.structure if is_new else None, has_work, seconds)
    with contextlib.closing(tuning), meeting as have_met:
        searches = have_met and ranks.is_first()
        if not (searches or is_forced) and (verdict := tuning.verdict()):
            graph = tuning.recalled(verdict)
        elif not (searches or is_forced or any(x.found and x.found.entry.package for x in tuning.regions)):
            graph = tuning.swapped([])
        else:
            with_host = not inductor.records_graphs(compilers.patches)
            used = tuning.settled(seconds * searches, compilers.trial, with_host)
            tuning.conclude(used, session.minutes * (have_met or not is_new), is_new)
            graph = tuning.swapped(used)
        function = compilers.final(graph, inputs)
    session.structures.add(tuning.structure)
    return function


def _device_of(inputs: Sequence[Any]) -> Any:
    """Of its largest tensor."""
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    return max(tensors, key=torch.numel).device if tensors else torch.device("meta")


def _key(keywords: Mapping[str, Any]) -> str:
    return repr(sorted(keywords.items()))


def _swap_before_buckets(compile_fn: Callable[..., Function]) -> Callable[..., Function]:
    """Under DDP, Dynamo cuts a graph at its buckets, and gives a back end the pieces with no real tensors.

    So this back end goes first, and the graph with its swaps is cut for Inductor. Any other is left as it was.
    """

    @functools.wraps(compile_fn)
    def first(self: Any, module: Any, inputs: Sequence[Any], **settings: Any) -> Function:
        wrapper = getattr(self.backend_compile_fn, "_torchdynamo_orig_backend", self.backend_compile_fn)
        if getattr(wrapper, "compiler_fn", wrapper) is not backend:
            return compile_fn(self, module, inputs, **settings)

        def split(lower: Lower) -> Lower:
            optimizer = copy.copy(self)
            optimizer.backend_compile_fn = lower
            return functools.partial(compile_fn, optimizer)

        keywords: dict[str, Any] = getattr(wrapper, "kwargs", {})
        function: Function = backend(module, inputs, **keywords, _split=split)
        return function

    return first


DDPOptimizer.compile_fn = _swap_before_buckets(DDPOptimizer.compile_fn)
