"""Which remedy can meet a target. Each is asked for its own preconditions, and on a small model tried."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch

from lipcheck import deadline
from lipcheck.errors import LipcheckError, RewriteError
from lipcheck.formats.members import members_of
from lipcheck.formats.model import Model
from lipcheck.graph import run_flat
from lipcheck.graph.constants import constants_in
from lipcheck.measurement.measure import Measurement
from lipcheck.measurement.models import open_model, open_parts
from lipcheck.measurement.problem import graph_of
from lipcheck.options.data.sources import with_datasets
from lipcheck.options.keywords import SearchOptions
from lipcheck.options.settings import Settings
from lipcheck.proof.cost import multiplications
from lipcheck.remedies.rescaling import Rescaling, require_plain_function, require_unharmed
from lipcheck.remedies.surroundings import without_holds
from lipcheck.remedies.targets import bound_of, observed_slope
from lipcheck.remedies.training.run import layout_for
from lipcheck.remedies.training.task import rows_for
from lipcheck.rewrite.rescale.equalization import constraints_for
from lipcheck.rewrite.rescale.layerwise import sources_of, with_factors
from lipcheck.rewrite.rescale.trial import Rescaled, Trial
from lipcheck.storage.drafts import Storage, storage
from lipcheck.storage.footprint import default_output

_MOST_BYTES, _MOST_WORK = 2**27, 2e6
"""Of a model that is stored on trial, and the multiplications of one that is also proved."""
_LEAST_SHARE_TO_TRAIN = 0.05
"""Of the observed slope. Further down, training leaves little more than a constant, and is refused."""
_LAYER_TARGETS = [0.93**step for step in range(127)]
"""As shares of the largest norm."""


@contextmanager
def prospects_of(path: Path, options: Mapping[str, Any]) -> Iterator[Prospects]:
    """Trial files go to the temporary folder."""
    shared = {name: options[name] for name in SearchOptions.__annotations__ if options.get(name) is not None}
    settings = replace(Settings.of(**shared), tight=False, gap=None, gains=False)
    model, draft = open_model(path, settings), default_output("normalize", path)
    with torch.no_grad(), storage(model, draft, in_place=False, dry_run=True) as place:
        yield Prospects(model, settings, place)


@dataclass(frozen=True)
class Prospects:
    """Each question raises a LipcheckError that says what is missing."""

    model: Model
    settings: Settings
    place: Storage

    def for_layers(self, factors: Mapping[str, float]) -> None:
        """`normalize --per-layer`, where it has to scale these layers so."""
        changes = with_factors({}, factors, sources_of(self.model))
        if self._can_store:
            old, new = self.model, self.place.store(changes)
            before, after = (Trial(m, graph_of(m, self.settings), _unasked, changes) for m in (old, new))
            require_unharmed(before, Rescaled(after), None, self.settings)

    def for_modules(self, names: Collection[str]) -> None:
        for name, part in open_parts(self.model, list(names)):
            if part.graph and not any(const.source for const in constants_in(part.graph)):
                raise RewriteError(f"'{name}' has no weights to change. Leave it out of --max-module.")

    def for_network(
        self, options: Mapping[str, Any], slope: float | None, besides: str | None = None
    ) -> tuple[str, dict[str, Any]]:
        """The first command that can bring the bound to the `target`, and the options that it needs."""
        target, obstacles = options["target"], []
        remedies: dict[str, Callable[[], dict[str, Any]]] = {
            "finetune": lambda: self._training(
                target, slope, with_datasets(options, self.model.request.arch)
            ),
            "normalize": lambda: self._rescaling(target),
            "normalize --per-layer": lambda: {"per_layer": True, "target": self._layer_target(target)},
        }
        for name, ask in remedies.items():
            try:
                if name != besides:
                    return name.split()[0], ask()
            except LipcheckError as error:
                obstacles.append(f"For `{name}`: {error}")
        raise RewriteError(" ".join(obstacles))

    def _training(self, target: float, slope: float | None, options: Mapping[str, Any]) -> dict[str, Any]:
        graph = graph_of(self.model, self.settings)
        if graph is None:
            raise RewriteError("Training needs the model's code. Give --arch.")
        rows, _ = rows_for(self.model, self.settings, options.get("data"), options.get("holdout"))
        run_flat(graph, rows.x[:2])
        if slope is None:
            slope = observed_slope(self.model, self.settings) or 0.0
        if target < _LEAST_SHARE_TO_TRAIN * slope:
            raise RewriteError("So far below the model's slope, training leaves little more than a constant.")
        if self._can_store:
            layout_for(self.model, graph, self.settings, self.place)
        return {}

    def _rescaling(self, target: float) -> dict[str, Any]:
        require_plain_function(self.settings)
        whole, part = self.model.graph, graph_of(self.model, self.settings)
        if whole is None or part is None:
            raise RewriteError("Weights alone have no bound on the network. Give --arch.")
        if not without_holds(self.model, self.settings.until):
            constraints_for(whole, part)
        try:
            if self.can_prove:
                require_unharmed(*self._job(target).network_from(self._first), None, self.settings)
        except LipcheckError:
            if not deadline.has_passed():  # A trial that was cut short tells nothing.
                raise
        return {}

    def _layer_target(self, limit: float) -> float:
        """About the highest with which the default bound meets the limit."""
        if not self.can_prove:
            raise RewriteError(
                "No target for the layers was sought, for lack of time. Try some with --dry-run."
            )

        def rescaled(target: float) -> tuple[Trial, Rescaled]:
            return self._job(target).layers_from(self._first, ())

        def suffices(target: float) -> bool:
            try:
                network = rescaled(target)[1].trial.report.network
            except RewriteError:  # Too low for the dtype, so the search has to go on above it.
                return True
            return network.status == "certified" and network.upper is not None and network.upper <= limit

        top = max(
            (each.upper or 0.0 for each in self._first.report.layers if each.kind == "linear"), default=0
        )
        targets = [float(f"{top * share:.2g}") for share in _LAYER_TARGETS if top]
        if (place := bisect_left(targets, True, key=suffices)) == len(targets):
            raise RewriteError(f"However small the layers are, the bound stays above {limit:g}.")
        require_unharmed(*rescaled(targets[place]), None, self.settings)
        return targets[place]

    def _job(self, target: float) -> Rescaling:
        return Rescaling(self.model, self.settings, target, False, self.place)

    @cached_property
    def _first(self) -> Measurement:
        return bound_of(self.model, self.settings, tight=False)

    @property
    def _can_store(self) -> bool:
        size = sum(file.stat().st_size for file in members_of(Path(self.model.source.path or "")))
        return size <= _MOST_BYTES and not deadline.has_passed()

    @property
    def can_prove(self) -> bool:
        graph = self.model.graph
        return graph is not None and sum(map(multiplications, graph.nodes)) <= _MOST_WORK and self._can_store


def _unasked() -> NoReturn:
    raise AssertionError("Comparing two models takes no proof.")
