"""Per-layer and whole-network bounds."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Unpack

from lipcheck.errors import Interrupted
from lipcheck.files import File
from lipcheck.measurement.measure import CutShort, measure, on_closing_the_gap, on_profiling, require_writable
from lipcheck.measurement.models import ModelLike, open_model
from lipcheck.options.keywords import SearchOptions, takes
from lipcheck.options.settings import Settings
from lipcheck.report import Report


@takes(SearchOptions)
def estimate(
    module_or_path: ModelLike,
    *,
    data: Any = None,
    witness: File | None = None,
    certificate: File | None = None,
    **options: Unpack[SearchOptions],
) -> Report:
    """Bound the Lipschitz constant of a model and of each of its layers. A module is left unchanged.

    Args:
        module_or_path: A module, the path of a model file, or the result of `load`.
        data: Inputs from which the search for `lower` starts: an array, an .npz with `x`, a CSV or TSV file,
            or a folder of images. For those, `preprocess` is as for `profile`.
        witness: An .npz to write, with the inputs `x1` and `x2` between which `lower` was observed.
        certificate: An .npz to write, with the proof of `upper`, for `verify` to replay.
        input_shape: With the batch axis. For several inputs, a list of shapes or a mapping from their names.
        example_inputs: In place of shapes, the arguments of one call of a module, nested as it takes them.
        arch: The code for a file of weights: `pkg.mod:factory`, `file.py:factory`, `timm:NAME`,
            `torchvision:NAME`, `chain`, or a chain with its activation, such as `chain:relu`.
        trust: Allow files that can run code when they are loaded.
        weights, table, side, padding, units: What a file leaves open, as for `load`.
        fix: Hold these inputs, by name, each at a number, an array or the array in an .npy file.
        module: Bound this submodule alone, at the shape that it gets. A region is then about its inputs.
        until: Bound the map up to this layer or tensor.
        minus_identity: For S, bound x -> f(x) - S x.
        input_scale: The constant relates dy / output_scale to dx / input_scale. Each is one number, one for
            each entry, an array that broadcasts, or an .npz with such an array.
        output_scale: See `input_scale`.
        norm: 2, 1 or "inf", on the input and the output alike.
        gains: Also bound each output's slope in each input, and on a region each output.
        input_names: A name for each entry of the flattened inputs, for limits and reports. Default: 0, 1, ...
        output_names: See `input_names`.
        input_range: Bound over this box only: (lo, hi) as numbers or arrays, an .npz with `lo` and `hi`, a
            .vnnlib property, or a mapping from names to pairs, which leaves any other input free.
        around: Bound over a ball around this sample only: an array, or an .npz with `x`.
        within: The ball's radius in `norm`. Like a range, it is in the model's own units.
        any_size: Prove one bound for every size of the spatial axes.
        tight: Optimise the network's bound, and search longer for its `lower`.
        gap: Branch until `upper <= (1 + gap) * lower`, or until a fixed count of work is done.
        timeout: End the whole run in about this many seconds, in place of that count.
        device: Where proofs and searches run. The default is the CPU.
        seed: Seeds the searches. Every seed gives valid bounds.

    Raises:
        LipcheckError: The model cannot be read, or an option is wrong.
        Interrupted: Ctrl-C ended the branching. Its `report` has the interval so far, and files are written.
    """
    settings = Settings.of(**options)
    model = open_model(module_or_path, settings)
    require_writable(model, witness=witness, certificate=certificate)
    try:
        measured = measure(model, settings, data=data)
    except CutShort as early:
        measured = early.measured
    notices = measured.save_certificate(certificate)
    if witness is not None:
        measured.save_witness(witness)
    notices += (*on_closing_the_gap(measured.report, settings), *on_profiling(measured.report.network))
    report = replace(measured.report, notices=(*measured.report.notices, *notices))
    if measured.findings.interrupted:
        raise Interrupted(report)
    return report
