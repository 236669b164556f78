"""The one place where regions are fused. Kinds make offers; `legality` says which may be taken, and costs which are.

First each node that must reach memory, and each reduction, is a region by itself. The fusions that are right at any
size are taken at once, and fix what is kept in memory. A timed shape then chooses among covers of those regions, and
to leave them as they are is one such cover.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kforge.compiler.ir import Kind, Node, Untraceable
from kforge.compiler.schedule import buffers, growth, legality
from kforge.compiler.schedule.cover import Cover
from kforge.compiler.schedule.growth import Rated
from kforge.compiler.schedule.kernel import AnyKernel
from kforge.compiler.schedule.moves import Move
from kforge.compiler.schedule.names import Names
from kforge.compiler.schedule.plan import Step
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.ranking import Ranking
from kforge.compiler.schedule.region import Fusion, Refusal, Region, unfused
from kforge.compiler.schedule.work import microseconds_alone
from kforge_toolchain.device import Device

KernelType = type[AnyKernel]


class _Offers(NamedTuple):
    """A kind's legal fusions, by a step's name and regions. One that grows them has the best `sets` for each shape."""

    rankings: dict[tuple[str, tuple[str, ...]], Ranking]
    sets: dict[str, list[Sequence[Rated]]]
    refusals: list[Refusal]


class Selector:
    """Where two kinds want one region, the earlier in `kinds` has it. `plain` has the regions for any size."""

    def __init__(self, program: Program, kinds: Sequence[KernelType], device: Device) -> None:
        self.program, self.device, self.kinds = program, device, kinds
        self._plain_kinds = {kind.KIND: kind for kind in kinds if kind.ANY_SIZE}
        self._refusals: list[Refusal] = []  # for any size
        self._offers: dict[KernelType, _Offers] = {}
        self._cover_for_any_size()
        kernels = (self._plain_kinds[each.kind](program, unfused(each), device) for each in program.cover.regions)
        self.plain = {kernel.name: Ranking(kernel) for kernel in kernels}

    # ---- Legality

    def _legal(self, offer: Fusion | Refusal | None, refusals: list[Refusal]) -> Fusion | None:
        """The offer, unless it ends among the `refusals`."""
        if isinstance(offer, Fusion):
            reason = legality.hazard(self.program, offer) or legality.cycle(self.program, offer)
            if reason is None:
                return offer
            offer = Refusal(offer.parts, reason)
        refusals += [offer] if offer else []
        return None

    def refusals(self) -> list[Refusal]:
        """Of all offers, for any size and for the timed shapes."""
        timed = (self._offered(kind).refusals for kind in self.kinds if not kind.ANY_SIZE)
        return [each for refusals in (self._refusals, *timed) for each in refusals]

    # ---- For any size

    def _cover_for_any_size(self) -> None:
        program = self.program
        for each in program.graph.nodes:
            if each in program.cuts and each.kind is not Kind.INPUT and each not in program.aliases:
                any(map(self._take, self._hosts(self._add(each))))
        for kind in self._plain_kinds.values():
            for offer in kind.match(program, self.device):
                self._take(offer)
        buffers.assign(program, self._add)

    def _add(self, each: Node) -> Region:
        program = self.program
        region = next(filter(None, (kind.seed(program, each) for kind in self._plain_kinds.values())), None)
        if region is None:
            raise Untraceable(f"`{program.name_of(each)}`, for which it has no kind of kernel")
        program.cover.append(region, (program.storage(read.node) for read in region.reads))
        return region

    def _hosts(self, guest: Region) -> Iterator[Fusion | Refusal | None]:
        """The earliest first, from the last region that it reads on. So no region has to be put off."""
        cover = self.program.cover
        for host in cover.regions[max(map(cover.regions.index, cover.needs(guest)), default=0) : -1]:
            # That would save only a launch, and could keep the reduction from its readers, which load its terms
            if bool(guest.anchors) != bool(host.anchors) and not _shares_a_tensor(host, guest):
                continue
            if _buries_a_pick(self.program, host, guest) or _buries_a_pick(self.program, guest, host):
                continue
            # It stays with its norm's statistic, so that the tuner can time both in the GEMM against neither
            if guest.members[0] in self.program.weighted and any(x.kind is Kind.CONTRACT for x in host.anchors):
                continue
            for kind in dict.fromkeys([host.kind, guest.kind]):
                yield self._plain_kinds[kind].absorb(host, guest)

    def _take(self, offer: Fusion | Refusal | None) -> bool:
        if fusion := self._legal(offer, self._refusals):
            self.program.cover.fuse(fusion)
        return fusion is not None

    # ---- What the kinds offer for timed shapes

    def _offered(self, kind: KernelType) -> _Offers:
        if kind not in self._offers:
            found, names = _Offers({}, {}, []), Names(self.plain)
            fusions = [x for each in kind.match(self.program, self.device) if (x := self._legal(each, found.refusals))]
            if kind.GROWS:
                for shape in self.program.task.shapes:
                    found.sets[shape] = self._best_sets(kind, fusions, shape, found.refusals)
                fusions = list(dict.fromkeys(x.fusion for sets in found.sets.values() for each in sets for x in each))
            for fusion in fusions:
                if fusion.region.name != fusion.parts[0].name:  # one that keeps its first part's name shares its code
                    fusion.region.name = names.claim(fusion.region.name)
                parts = [self.plain[part.name] for part in fusion.parts if kind.REVERSIBLE]
                ranking = Ranking(kind(self.program, fusion, self.device), parts)
                found.rankings[fusion.region.name, ranking.fuses] = ranking
            self._offers[kind] = found
        return self._offers[kind]

    def _best_sets(
        self, kind: KernelType, seeds: Iterable[Fusion], shape: str, refusals: list[Refusal]
    ) -> list[Sequence[Rated]]:
        sizes, alone = self.program.task.shapes[shape], self._alone(shape)

        def rate(fusion: Fusion) -> Rated | None:
            if not self._legal(fusion, refusals):
                return None
            kernel = kind(self.program, fusion, self.device)
            if costs := [kernel.cost(config, sizes) for config in kernel.configs(sizes)]:
                return Rated(fusion, sum(alone[part] for part in fusion.parts) - min(costs))
            refusals.append(Refusal(fusion.parts, "what they would keep on chip does not fit", shape))
            return None

        series: dict[Hashable, list[Fusion]] = {}
        for seed in (each for each in seeds if each.shape == shape):
            series.setdefault(seed.series, []).append(seed)
        found = (each for own in series.values() for each in growth.grow(own, rate))
        return growth.best_sets(found, self.program.cover, sum(alone.values()))

    def _alone(self, shape: str) -> dict[Region, float]:
        program, sizes = self.program, self.program.task.shapes[shape]
        return {each: microseconds_alone(program, each, sizes, self.device) for each in program.cover.regions}

    def rough_estimate(self, shape: str) -> float:
        """The µs of the best cover, with each unfused region rated by its bytes and FLOPs alone."""
        sets = (each for kind in self.kinds if kind.GROWS for each in self._offered(kind).sets[shape])
        return sum(self._alone(shape).values()) - max([0, *(sum(one.saving for one in each) for each in sets)])

    # ---- Steps

    def find(self, step: Step) -> Ranking | None:
        if not step.fuses:
            own = self.plain.get(step.name)
            return own if own and step.kind == own.kernel.KIND else None
        kinds = (kind for kind in self.kinds if step.kind == kind.KIND and not kind.ANY_SIZE)
        return next(filter(None, (self._offered(kind).rankings.get((step.name, step.fuses)) for kind in kinds)), None)

    def __getitem__(self, step: Step) -> Ranking:
        if (ranking := self.find(step)) is None:
            raise KeyError(step.name)
        return ranking

    def rankings(self, kind: KernelType) -> list[Ranking]:
        """Of the legal fusions that a kind offers for timed shapes."""
        return list(self._offered(kind).rankings.values())

    def cover(self, steps: Iterable[Step]) -> Cover:
        return self.program.cover.regrouped(self[step].kernel.fusion for step in steps)

    # ---- Covers of a timed shape

    def with_first_fusions(self, steps: Sequence[Step], shape: str) -> list[Step]:
        return self._fused(steps, self._in_turn(self._first_fusions(), shape), shape, {})

    def other_first_covers(self, steps: Sequence[Step], shape: str) -> Iterator[list[Step]]:
        """With the optional fusions taken first, taken last, and left out."""
        rankings = self._first_fusions()
        if (required := [each for each in rankings if not each.kernel.is_optional]) != rankings:
            yield from (self._fused(steps, each, shape, {}) for each in (rankings, required + rankings, required))

    def _first_fusions(self) -> list[Ranking]:
        return [each for kind in self.kinds if not (kind.ANY_SIZE or kind.MOVE) for each in self.rankings(kind)]

    def _in_turn(self, rankings: Iterable[Ranking], shape: str) -> list[Ranking]:
        """An optional fusion that would only run as its parts comes last, so that it keeps them from no other."""

        def is_undone(ranking: Ranking) -> bool:
            step = ranking.kernel.is_optional and ranking.taken(self.program.task.shapes[shape], None)
            return isinstance(step, Step) and bool(step.parts)

        return sorted(rankings, key=is_undone)

    def covers(self, steps: Sequence[Step], shape: str, move: Move) -> Iterator[list[Step]]:
        """What a move may make of the steps, the most promising first.

        Fusions that grow get the first choice of regions, so the others that the steps hold are made anew after them.
        Where they are expected to save nothing, they come last.
        """
        sizes, earlier = self.program.task.shapes[shape], {step.name: step for step in steps}
        held = {self[step].kernel.MOVE for step in steps}
        others = [kind for kind in self.kinds if not (kind.ANY_SIZE or kind.GROWS)]
        doubtful = []
        for kind in (each for each in self.kinds if each.GROWS and each.MOVE is move and move not in held):
            by_fusion = {each.kernel.fusion: each for each in self.rankings(kind)}
            for chosen in self._offered(kind).sets[shape]:
                plain = [each.taken(sizes, earlier.get(name)) for name, each in self.plain.items()]
                rankings = [by_fusion[each.fusion] for each in chosen]
                rankings += [x for each in others if each.MOVE in (None, move, *held) for x in self.rankings(each)]
                rankings = self._in_turn(rankings, shape)
                cover = self._fused([step for step in plain if isinstance(step, Step)], rankings, shape, earlier)
                if sum(each.saving for each in chosen) > 0:
                    yield cover
                else:
                    doubtful.append(cover)
        yield self._fused(steps, [x for each in others if each.MOVE is move for x in self.rankings(each)], shape, {})
        yield from doubtful

    def _fused(
        self, steps: Sequence[Step], rankings: Iterable[Ranking], shape: str, earlier: Mapping[str, Step]
    ) -> list[Step]:
        """With each fusion whose parts are still free."""
        cover, sizes = self.cover(steps), self.program.task.shapes[shape]
        step_of, earlier = dict(zip(cover.regions, steps, strict=True)), {**earlier, **{x.name: x for x in steps}}
        for ranking in rankings:
            fusion = ranking.kernel.fusion
            if cover.can_fuse(fusion.parts):
                step = ranking.taken(sizes, earlier.get(fusion.region.name))
                if isinstance(step, Step):
                    cover.fuse(fusion)
                    step_of[fusion.region] = step
        return [step_of[region] for region in cover.regions]


def _shares_a_tensor(host: Region, guest: Region) -> bool:
    return not {*host.members, *(read.node for read in host.reads)}.isdisjoint(read.node for read in guest.reads)


def _buries_a_pick(program: Program, own: Region, other: Region) -> bool:
    """In a reduction over the GEMM's rows, a pick could no longer join its epilogue, and all logits would be stored."""
    return bool(other.anchors) and any(each in program.picks and each.shape == other.shape for each in own.members)
