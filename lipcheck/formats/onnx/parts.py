"""Groups of nodes that a user can name: one node with several results, or a submodule."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

from onnx import NodeProto

from lipcheck.errors import UsageError
from lipcheck.formats.aliases import is_key, owner_of
from lipcheck.formats.onnx.listing import matrix_in
from lipcheck.formats.onnx.names import LATER_CALL, LAYERS, SCOPES, modules_of, note_of
from lipcheck.formats.onnx.step import Entry, values_of
from lipcheck.formats.onnx.tensors import REALS
from lipcheck.graph import Const, StoredLayer, Value
from lipcheck.report import prefixes

ASSUMPTION = "'{}' is the nodes that the exporter recorded under that name."
_EXPORT_ALONE = "Export the submodule alone, or give the PyTorch model."
_RULES = "pkg.onnxscript.rewriter.rule_name"


@dataclass(frozen=True, eq=False)
class TranslatedNode:
    """One node of the file, as it was translated."""

    node: NodeProto
    name: str
    read: Mapping[str, Entry]
    made: Mapping[str, Entry]
    layers: Sequence[StoredLayer]
    """Those that it listed without a place."""


@dataclass(frozen=True, eq=False)
class Part:
    inputs: list[Value]
    fed: dict[str, Value]
    """The inputs again, under the name of each tensor that holds one."""
    outputs: list[Value]
    layers: list[StoredLayer]


class Groups:
    def __init__(self, ran: Sequence[TranslatedNode], outputs: Sequence[Entry]) -> None:
        self._active = [each for each in ran if values_of(each.made.values())]
        self._outputs, self._read = set(outputs), {entry for each in ran for entry in each.read.values()}
        self._makers = {entry: each for each in self._active for entry in each.made.values()}
        self._readers: dict[Entry, list[TranslatedNode]] = defaultdict(list)
        for each in self._active:
            for entry in each.read.values():
                self._readers[entry].append(each)

    @cached_property
    def _recorded(self) -> dict[str, list[TranslatedNode]]:
        members = defaultdict(list)
        for each in self._active:
            for path in dict.fromkeys(modules_of(each.node) or ()):
                members[path].append(each)
        return dict(members)

    @cached_property
    def _unrecorded(self) -> list[TranslatedNode]:
        return [each for each in self._active if modules_of(each.node) is None]

    @cached_property
    def modules(self) -> dict[str, list[TranslatedNode]]:
        """Without those that touch a node of no recorded module, which may be one of theirs."""
        unclear: set[str] = set()
        for each in self._unrecorded if self._recorded else ():
            before = (self._makers.get(entry) for entry in each.read.values())
            after = (reader for entry in each.made.values() for reader in self._readers[entry])
            unclear.update(path for near in (*before, *after) if near for path in modules_of(near.node) or ())
        return {path: group for path, group in self._recorded.items() if path not in unclear}

    @property
    def names(self) -> tuple[str, ...]:
        """What a glob chooses among. Nothing if a whole submodule with weights may have lost its record."""
        lost = (matrix_in(name, entry) for each in self._unrecorded for name, entry in each.read.items())
        return (*self._recorded, *self._uncalled) if self._recorded and not any(lost) else ()

    @cached_property
    def _owners(self) -> set[str]:
        """The submodules whose weights are in use."""
        keys = {key for each in self._active for entry in each.read.values() for key in entry.keys}
        return {path for key in keys for path in prefixes(owner_of(key))}

    @cached_property
    def _uncalled(self) -> list[str]:
        """Without lists of modules, which the file shows only by the numbers of their members."""
        known = {path for name in (*self._recorded, *self._owners) for path in prefixes(name)}
        lists = {parent for parent, _, last in (path.rpartition(".") for path in known) if last.isdigit()}
        return sorted(known - lists - self._recorded.keys())

    def results(self, group: Sequence[TranslatedNode]) -> list[Entry]:
        """What the rest of the model reads or returns, and what nothing reads."""
        inside = set(group)
        return [
            entry
            for each in group
            for entry in each.made.values()
            if entry in self._outputs
            or entry not in self._read
            or not inside.issuperset(self._readers[entry])
        ]

    def ends(self) -> dict[str, list[Value]]:
        """Where `--until` stops for each name of a node or a module."""
        named = defaultdict(list)
        for each in self._active:
            is_own_name = len(each.made) > 1 and each.name not in each.made
            for name in {each.node.name, each.name if is_own_name else ""} - {""}:
                named[name].append(each)
        return {name: values_of(self.results(group)) for name, group in (named | self.modules).items()}

    def part(self, name: str, fed: Mapping[str, Value]) -> Part:
        """`fed` has the whole graph's inputs by their tensors' names. A lookup in the part makes one."""
        calls = self._calls(name)
        group = [each for call in calls for each in call]
        made = {entry for each in group for entry in each.made.values()}
        entering = {n: e for each in group for n, e in each.read.items() if e.values and e not in made}
        if not all(entry.sized for entry in entering.values()):
            raise UsageError(
                f"The shape that '{name}' gets is unknown, as it stands behind a node without a rule. "
                + _EXPORT_ALONE
            )
        inside = set(group)
        if merged := next((each for each in self._active if self._straddles(each, name, inside)), None):
            raise UsageError(
                f"The exporter may have merged a step across the edge of '{name}', as when it folds a "
                f"BatchNorm into the layer '{merged.name}'. Choose a module around both, export with "
                "do_constant_folding=False (optimize=False under dynamo), or give the PyTorch model."
            )
        looked_up = {key: fed[key] for each in group for key in each.made if key in fed}
        return Part(
            list(dict.fromkeys([*values_of(entering.values()), *looked_up.values()])),
            {key: entry.held for key, entry in entering.items() if isinstance(entry.held, Value)} | looked_up,
            values_of(self.results(group)),
            [layer for each in group for layer in each.layers],
        )

    def _module(self, name: str) -> list[TranslatedNode]:
        if name in self.modules:
            return self.modules[name]
        if name in self._recorded:
            raise UsageError(
                f"The file does not record whether the nodes next to '{name}' belong to it. {_EXPORT_ALONE}"
            )
        if self.modules and name in self._uncalled:
            raise UsageError(
                f"The file records no call of '{name}', but uses what is inside it. Choose a module that "
                "has a call, limit its weights with --max-layer, or give the PyTorch model."
            )
        if not self.modules:
            raise UsageError(
                f"This ONNX file does not record which submodule ran its nodes, so '{name}' cannot be cut "
                f"out. {_EXPORT_ALONE}"
            )
        nearest = get_close_matches(name, self.modules, n=3, cutoff=0.4) or list(self.modules)[:3]
        raise UsageError(f"The file records no submodule '{name}'. Try one of: {', '.join(nearest)}.")

    def _calls(self, name: str) -> list[list[TranslatedNode]]:
        """The older exporter records a later call's own nodes as `name_1`, and its children's as `name`."""
        parents = {parent for path in self._recorded for parent in prefixes(path)[:-1]}
        later = [
            path
            for path, (first, *_) in self._recorded.items()
            if path != name and LATER_CALL.sub("", path) == name and not note_of(first.node, SCOPES)
            if path not in parents and path not in self._owners
        ]
        calls = [self._module(path) for path in (name, *later)]
        values = [
            {v for n in call for v in values_of((*n.read.values(), *n.made.values()))} for call in calls
        ]
        are_joined = sum(map(len, values)) > len(set().union(*values)) or (later and name in parents)
        if are_joined or any(self._comes_back(call) or _repeats(call) for call in calls):
            raise UsageError(
                f"'{name}' runs more than once in this file, which does not tell its calls apart. "
                + _EXPORT_ALONE
            )
        return calls

    def _straddles(self, ran: TranslatedNode, name: str, inside: set[TranslatedNode]) -> bool:
        """Whether the node may stand for several steps, of which only some are the submodule's."""
        node, rules = ran.node, note_of(ran.node, _RULES)
        if not (scopes := note_of(node, SCOPES)):
            # The node keeps the layer's place. A folded norm leaves only a bias that has lost its name.
            has_bias = node.op_type in LAYERS and any(node.input[2:])
            if not (node.op_type.startswith("Fused") or (has_bias and not is_key(node.input[2]))):
                return False
            if ran in inside:
                return bool(self._outputs.intersection(ran.made.values())) or not all(
                    inside.issuperset(self._readers[entry]) for entry in ran.made.values()
                )
            return any(inside.intersection(self._readers[entry]) for entry in ran.made.values())
        # The node takes the place of its last step. Only a layer's weight tells where an earlier one stood.
        makers = {self._makers.get(entry) for entry in ran.read.values() if entry.values}
        if node.op_type in LAYERS and ("BatchNorm" in rules or "batch_norm" in scopes.rpartition(",")[2]):
            owners = [owner_of(key) for key in ran.read[node.input[1]].keys if "." in key]
            if any((name in prefixes(owner)) != (ran in inside) for owner in owners):
                return True
            if not owners:
                return not makers <= inside if ran in inside else bool(makers & inside)
        return ran in inside and bool(re.search("Fuse(?!BatchNorm)", rules)) and not makers <= inside

    def _comes_back(self, group: Sequence[TranslatedNode]) -> bool:
        """Whether a result of the group reaches it again through other nodes."""
        inside = set(group)
        behind: set[TranslatedNode] = set()
        for each in self._active:
            makers = {self._makers.get(entry) for entry in each.read.values()}
            if each in inside and makers & behind:
                return True
            if each not in inside and (makers & behind or makers & inside):
                behind.add(each)
        return False


def _repeats(group: Sequence[TranslatedNode]) -> bool:
    """Whether every node has a twin, as after two calls. The older exporter numbers a later call."""
    depth = min(len(modules_of(each.node) or ()) for each in group)
    children = [each for each in group if len(modules_of(each.node) or ()) > depth]
    return min(Counter(map(_signature, children or group)).values()) > 1


def _signature(ran: TranslatedNode) -> tuple[object, ...]:
    weights = [
        (entry.held.shape, entry.held.tensor.double().nan_to_num().sum().item())
        for entry in ran.read.values()
        if isinstance(entry.held, Const) and entry.dtype in REALS
    ]
    return ran.node.op_type, LATER_CALL.sub("", (modules_of(ran.node) or ("",))[-1]), *weights
