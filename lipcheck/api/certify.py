"""Certified radii and accuracy of a classifier."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from lipcheck.errors import UsageError
from lipcheck.files import File, staged
from lipcheck.measurement.certifier import certifier_of, class_graph
from lipcheck.measurement.measure import require_writable
from lipcheck.measurement.models import ModelLike, open_for_samples
from lipcheck.measurement.problem import assumptions_of
from lipcheck.options.data.dataset import Dataset
from lipcheck.options.keywords import BasicOptions, takes
from lipcheck.options.samples import read_samples, read_stored, sample_shape
from lipcheck.options.settings import Settings
from lipcheck.ranks import rank
from lipcheck.report import Certification, require_eval_mode


class CertifyOptions(BasicOptions, total=False):
    input_scale: Any
    timeout: float | None


@takes(CertifyOptions)
@torch.inference_mode(False)
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def certify(
    module_or_path: ModelLike,
    *,
    data: Any,
    radius: float,
    witness: File | None = None,
    **options: Unpack[CertifyOptions],
) -> Certification:
    """For each sample, find a radius within which no change of the input can change the predicted class.

    Radii, predictions and flips are those of the model as it runs in its stored dtypes.

    Args:
        data: An .npz with inputs `x` and class numbers `y`, an (x, y) pair, a table with a column `label`,
            or images in a folder for each class.
        radius: The radius at which to count the certified and the attacked accuracy.
        witness: An .npz to write, with an input `x` for each correct sample that was flipped within the
            radius, and `index`, its row in the data.
        input_range: If given, the samples must lie in the box, and proofs and attacks stay inside it.
        input_scale: Radii and distances are those of dx / input_scale. It is one number, or one for each
            channel or entry. The data, the range and the witness stay in the model's own units.
        tight: Tune the bounds, and split neurons for the samples that are still undecided.
        timeout: End the searches after this many seconds. Every sample keeps a true radius.

    The other arguments are those of `estimate`. Without `input_shape`, x tells it.

    Raises:
        LipcheckError: The model has no bound, or the data does not fit it.
    """
    if not 0 <= radius < math.inf:
        raise UsageError(f"The radius must be a finite number from 0 up, not {radius!r}.")
    settings = Settings.of(**options)
    arrays = data if isinstance(data, Dataset) else read_stored(data, labels=True)
    model = open_for_samples(module_or_path, settings, arrays)
    require_eval_mode(model.assumptions)
    require_writable(model, witness=witness)
    radius = float(radius)
    graph = class_graph(model, settings)
    samples = read_samples(arrays, graph, labels=True)
    assert samples.y is not None
    certifier = certifier_of(model, settings, samples.x, samples.y)
    outcome = certifier.run(samples.x.flatten(1), samples.y, radius, witnesses=witness is not None)
    correct = np.array(outcome.predictions) == samples.y.numpy()
    flipped = correct & (np.array(outcome.attack_radii) <= radius)
    if witness is not None and rank() == 0:
        with staged(Path(witness).expanduser()) as draft, draft.open("wb") as file:
            x = torch.cat(outcome.witnesses).reshape(-1, *sample_shape(arrays))
            np.savez(file, x=x, index=np.flatnonzero(flipped))
    return Certification(
        radius=radius,
        accuracy=correct.mean().item(),
        certified_accuracy=(correct & (np.array(outcome.radii) >= radius)).mean().item(),
        attacked_accuracy=(correct & ~flipped).mean().item(),
        radii=tuple(outcome.radii),
        attack_radii=tuple(outcome.attack_radii),
        predictions=tuple(outcome.predictions),
        labels=tuple(samples.y.tolist()),
        model=model.source,
        input_shapes={value.name: value.shape for value in graph.inputs},
        options=settings.to_options(model.request),
        assumptions=(
            *assumptions_of(model, settings),
            *certifier.assumptions,
            *getattr(data, "assumptions", ()),
        ),
        notices=(*model.notices, *certifier.notices, *dict.fromkeys(outcome.notices)),
    )
