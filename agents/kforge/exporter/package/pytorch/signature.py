"""A drop-in takes its arguments and gives its results as the original's `forward` does."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from .. import patterns
from .custom_op import unpacked
from .export import bind
from .launcher import Tensor


class Signature:
    """`is_plain` says that `forward` takes tensors alone, in the task's order."""

    def __init__(self, module: Mapping[str, Any]) -> None:
        self._name, self._arguments, self._results = module["name"], module["arguments"], module["results"]
        self._texts = module["signature"] or {name: name for name in self._arguments}
        self._patterns = {name: patterns.compiled(text) for name, text in self._texts.items()}
        self._needed = [name for name, text in self._texts.items() if patterns.names(text)]
        # The task's name for a tensor serves as a keyword too.
        self._keywords = {text: name for name, text in self._texts.items() if text in self._arguments}
        self._keywords |= {name: name for name in self._texts}
        self._returns = patterns.compiled(module["returns"]) if module["returns"] else None
        self.is_plain = list(self._texts.values())[: len(self._arguments)] == self._arguments

    def tensors(self, values: Sequence[Any], named: Mapping[str, Any]) -> tuple[Tensor, ...]:
        """The task's arguments. Any other parameter may be given only the value that the module was read with."""
        names = list(self._texts)
        if len(values) > len(names):
            raise TypeError(f"the inputs are {', '.join(names)}, and {len(values)} were given")
        given = dict(zip(names, values, strict=False))
        for keyword, value in named.items():
            if (name := self._keywords.get(keyword, keyword)) in given:
                raise TypeError(f"{name} is given twice")
            given[name] = value
        found: dict[str, Tensor] = {}
        for name, value in bind(self._needed, (), given, [x for x in names if x not in self._needed]).items():
            if not patterns.matches(self._patterns[name], value, found):
                read = "its default" if self._texts[name] == "..." else self._texts[name]
                raise ValueError(
                    f"{self._name} was read with {read} for {name}, and its kernels compute only that. Read it "
                    "again with `kforge init --from`, or use the original module for this call"
                )
        return tuple(found[name] for name in self._arguments)

    def returned(self, results: Any) -> Any:
        """`results` is one tensor, or a flat tuple."""
        if self._returns is None:
            return results
        return patterns.filled(self._returns, dict(zip(self._results, unpacked(results), strict=True)))

    def call(self, module: Any, arguments: Mapping[str, Tensor]) -> Any:
        """Calls an original. By name where it has these names, as it may have other parameters between them."""
        own = inspect.signature(module.forward).parameters
        required = [name for name in self._texts if name in own and own[name].default is own[name].empty]
        names = (name for name in self._texts if name in self._needed or name in required)
        given = {name: patterns.filled(self._patterns[name], arguments) for name in names}
        keywords = {x.name for x in own.values() if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
        first = [given.pop(x.name) for x in own.values() if x.kind is x.POSITIONAL_ONLY and x.name in given]
        return module(*first, **given) if given.keys() <= keywords else module(*first, *given.values())

    def results(self, returned: Any) -> list[Any] | None:
        """Those of an original, in a row. None where they have another form than was read."""
        if self._returns is None:
            return list(returned) if isinstance(returned, tuple | list) else [returned]
        found: dict[str, Any] = {}
        return list(found.values()) if patterns.matches(self._returns, returned, found) else None
