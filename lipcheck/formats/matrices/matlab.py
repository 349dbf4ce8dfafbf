"""MAT-files with a cell of weights, as LipSDP has them, and perhaps cells of biases and activations."""

from __future__ import annotations

import copy
import io
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lipcheck.errors import ModelError
from lipcheck.formats.checkpoint.dense_network import STEPS, AfterLayer
from lipcheck.formats.checkpoint.naming import natural_order
from lipcheck.formats.detect import damaged
from lipcheck.formats.matrices.arrays import MOST_BYTES, Arrays, past_limit
from lipcheck.formats.matrices.mat_layout import PLAIN, NestingCheck
from lipcheck.ops import Softmax, activations

_STEPS: dict[str, AfterLayer] = STEPS | {
    "poslin": activations.RELU, "tansig": activations.TANH, "logsig": activations.SIGMOID,
    "satlin": activations.clip(0.0, 1.0), "satlins": activations.clip(-1.0, 1.0), "purelin": None,
    "softmax": Softmax((1,)),
}  # fmt: skip
_WEIGHTS = re.compile(r"(?i)w|ws|weights?")
_BIASES = re.compile(r"(?i)b|bs|bias(es)?")
_ACTIVATIONS = re.compile(r"(?i)(.*_)?(act|transfer).*")
_COUNTS = re.compile(r"(?i)(n|num|number)_?(of)?_?(in|out|layer|neuron|hidden).*|.*(size|dim)s?")


class _MatVariable(NamedTuple):
    name: str
    """With the structs around it."""
    items: list[tuple[Any, Any]]
    """For each array in it, what holds it and under which index."""

    def is_named(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.fullmatch(self.name.rpartition(".")[2]))

    @property
    def arrays(self) -> list[np.ndarray]:
        return [holder[index] for holder, index in self.items]


class MatFile(Arrays):
    def __init__(self, path: Path) -> None:
        self.path, self._content = path, _load(path)
        slots = self._slots(self._content)
        arrays = {name: holder[index] for name, (holder, index) in slots.items()}
        super().__init__(
            path, {name: _flat(name, arrays[name]) for name in sorted(arrays, key=natural_order)}
        )

    def steps(self, layers: int) -> list[AfterLayer] | None:
        """What the file says follows each layer. A missing last name is nothing."""
        found = [each for each in _variables(self._content) if each.is_named(_ACTIVATIONS) and _is_text(each)]
        if not found:
            return None
        names = [str(name).strip() for each in found for array in each.arrays for name in array.flat]
        if len(found) > 1 or len(names) not in (layers, layers - 1):
            raise ModelError(f"{self.path} names {len(names)} activations for {layers} layers. {PLAIN}")
        if unknown := [name for name in names if name.lower() not in _STEPS]:
            raise ModelError(
                f"{self.path} names the activation {unknown[0]!r}, whose name alone does not define it here. "
                "Write ONNX with exportONNXNetwork, or save the file without the names and give --arch "
                "chain:NAME."
            )
        return [_STEPS[name.lower()] for name in names] + [None] * (layers - len(names))

    def save(self, replaced: Mapping[str, np.ndarray], destination: Path) -> None:
        import scipy.io

        content = copy.deepcopy(self._content)
        for name, (holder, index) in self._slots(content).items():
            if name in replaced:
                holder[index] = replaced[name].reshape(holder[index].shape)
        with destination.open("wb") as stream:
            scipy.io.savemat(stream, content, long_field_names=True)

    def _slots(self, content: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Where each array of numbers lies. The cells' are called W1, b1, W2 and so on."""
        variables = [each for each in _variables(content) if not _is_text(each)]
        slots: dict[str, tuple[Any, Any]] = {}
        for variable in variables:
            stem = "W" if variable.is_named(_WEIGHTS) else "b" if variable.is_named(_BIASES) else None
            if not stem and _tells_sizes(variable, variables):
                continue
            for number, (holder, index) in enumerate(variable.items, 1):
                own = variable.name.rpartition(".")[2] + str(number) * (len(variable.items) > 1)
                if (name := f"{stem}{number}" if stem else own) in slots:
                    raise ModelError(f"{self.path} holds '{variable.name}' beside another network. {PLAIN}")
                if stem == "W" and (holder[index].ndim != 2 or not holder[index].size):
                    raise ModelError(
                        f"'{variable.name}' in {self.path} is not a list of dense layers. {PLAIN}"
                    )
                if holder[index].size:
                    slots[name] = holder, index
        return slots


def _flat(name: str, array: np.ndarray) -> np.ndarray:
    """MATLAB has no vectors or scalars, only matrices with one row or column."""
    is_vector = array.size == max(array.shape) and not re.fullmatch(r"(?i)(w|weights?)_?\d+", name)
    return array.reshape(-1) if is_vector else array


def _is_text(variable: _MatVariable) -> bool:
    return all(array.dtype.kind == "U" or not array.size for array in variable.arrays)


def _tells_sizes(variable: _MatVariable, variables: list[_MatVariable]) -> bool:
    """Such as layer_sizes, if its numbers are indeed counts of the network's parts."""
    shapes = [array.shape for each in variables if each.is_named(_WEIGHTS) for array in each.arrays]
    if not (shapes and variable.is_named(_COUNTS)):
        return False
    hidden = sum(shape[0] for shape in shapes[:-1])
    counts = {size for shape in shapes for size in shape} | {len(shapes) + more for more in (-1, 0, 1)}
    counts |= {hidden, hidden + shapes[-1][0], hidden + shapes[-1][0] + shapes[0][-1]}
    return all(counts.issuperset(array.flat) for array in variable.arrays)


def _variables(content: dict[str, Any]) -> Iterator[_MatVariable]:
    for name in content:
        yield from _within(name, [(content, name)])


def _within(name: str, items: list[tuple[Any, Any]]) -> Iterator[_MatVariable]:
    """Cells and arrays of structs are opened, and each field of a struct is a variable of its own."""
    plain, cells, fields = [], [], dict[str, list[tuple[Any, Any]]]()
    for holder, index in items:
        if (array := holder[index]) is None:
            continue  # how scipy shows a struct without fields
        places = [place[::-1] for place in np.ndindex(array.shape[::-1])] if array.dtype.hasobject else []
        for field in array.dtype.names or ():
            fields.setdefault(field, []).extend((array[field], place) for place in places)
        if array.dtype == object:
            cells += [(array, place) for place in places]
        elif not array.dtype.names:
            plain.append((holder, index))
    if plain:
        yield _MatVariable(name, plain)
    if cells:
        yield from _within(name, cells)
    for field, members in fields.items():
        yield from _within(f"{name}.{field}", members)


def _load(path: Path) -> dict[str, Any]:
    import scipy.io  # It is slow to import, and only this format needs it.

    with path.open("rb") as handle:
        if handle.read(10) == b"MATLAB 7.3":
            raise ModelError(f"{path} is a MAT-file of version 7.3. Save it again with save(FILE, '-v7').")
    if path.stat().st_size > MOST_BYTES:
        raise past_limit(path)
    data = path.read_bytes()
    try:
        NestingCheck(data, path)
        with warnings.catch_warnings(action="error"):  # scipy only warns of a name that occurs twice
            content = scipy.io.loadmat(io.BytesIO(data), mat_dtype=True)
    except ModelError:
        raise
    except Exception as error:  # scipy has no one type for a damaged file
        raise damaged(path, error) from error
    return {name: value for name, value in content.items() if not name.startswith("__")}
