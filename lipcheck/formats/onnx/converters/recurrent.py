"""RNN, GRU and LSTM, with their usual activations, over whole sequences."""

from __future__ import annotations

from functools import partial

import torch

from lipcheck.errors import ModelError
from lipcheck.formats.onnx.step import NoRule, OnnxNode, converts
from lipcheck.graph import Const
from lipcheck.ops import Operand, Recurrent
from lipcheck.ops.recurrent import Cell

MOST_STEPS = 2**16

_GATE_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
"""Where each of torch's gates stands among ONNX's: z, r, h for a GRU and i, o, f, c for an LSTM."""
_CELLS: dict[tuple[str, ...], Cell] = {
    ("RNN", "tanh"): "rnn_tanh",
    ("RNN", "relu"): "rnn_relu",
    ("GRU", "sigmoid", "tanh"): "gru",
    ("LSTM", "sigmoid", "tanh", "tanh"): "lstm",
}
_DIRECTIONS = {"forward": [False], "foward": [False], "reverse": [True], "bidirectional": [False, True]}
"""Whether each pass runs backwards. Version 1 of GRU misspells its default."""


def _cell(step: OnnxNode, direction: int) -> Cell:
    usual = next(key[1:] for key in _CELLS if key[0] == step.op)
    given = [name.decode().lower() for name in step.attr("activations") or ()]
    names = tuple(given[direction * len(usual) : (direction + 1) * len(usual)]) if given else usual
    if (step.op, *names) not in _CELLS:
        raise NoRule(f"there is no rule for the activations {', '.join(names)}")
    return _CELLS[(step.op, *names)]


def _require_plain(step: OnnxNode, steps: int) -> None:
    if "clip" in step.given or step.flag("input_forget") or (step.get(7) and step.tensor(7).any()):
        raise NoRule("there is no rule for clipping, coupled gates or peepholes")
    if any(length != steps for length in step.numbers(4) or ()):
        raise NoRule("there is no rule for sequences that stop early")


def _layer(step: OnnxNode, direction: int) -> Recurrent:
    order = _GATE_ORDER[step.op]

    def gates(place: int, half: int = 0, halves: int = 1) -> Const:
        return step.const(place).map(
            lambda stored: stored[direction].unflatten(0, (halves, len(order), -1))[half, order].flatten(0, 1)
        )

    input_bias, hidden_bias = (gates(3, half, 2) if step.get(3) else None for half in (0, 1))
    reset_after = step.flag("linear_before_reset")
    return Recurrent(_cell(step, direction), gates(1), gates(2), input_bias, hidden_bias, reset_after)


def _one_pass(step: OnnxNode, x: Operand, direction: int, *, backwards: bool) -> list[Operand]:
    """Every hidden state (steps, 1, batch, hidden), then each kind of last state (1, batch, hidden)."""
    b, layer, flip = step.b, _layer(step, direction), partial(torch.flip, dims=[0])
    (steps, batch, features), hidden = x.shape, layer.hidden_weight.shape[1]
    rows = hidden * len(_GATE_ORDER[step.op])
    if (layer.input_weight.shape, layer.hidden_weight.shape) != ((rows, features), (rows, hidden)):
        raise ValueError("its weights do not fit its input")
    pick = partial(torch.select, dim=int(step.flag("layout")), index=direction)
    given = [step.get(5), step.get(6)][: 1 + (step.op == "LSTM")]
    firsts = [b.move("slice", pick, state) if state else Const(torch.zeros(batch, hidden)) for state in given]
    states = b.apply(layer, b.move("reverse", flip, x) if backwards else x, *firsts)
    kinds = [
        b.move("slice", partial(torch.narrow, dim=2, start=n * hidden, length=hidden), states)
        for n in range(len(given))
    ]
    every = b.move("reverse", flip, kinds[0]) if backwards else kinds[0]
    return [
        b.reshape(every, (steps, 1, batch, hidden)),
        *(b.move("slice", lambda s: s[-1:], kind) for kind in kinds),
    ]


@converts(*_GATE_ORDER)
def recurrent(step: OnnxNode) -> tuple[Operand, ...]:
    b, batch_first = step.b, step.flag("layout")
    x = b.permute(step[0], (1, 0, 2)) if batch_first else step[0]
    if x.shape[0] > MOST_STEPS:
        raise ModelError(
            f"'{b.name}' runs {x.shape[0]:,} steps, past the limit of {MOST_STEPS:,}. Use a shorter input."
        )
    _require_plain(step, x.shape[0])
    directions = _DIRECTIONS[step.choice("direction", _DIRECTIONS)]
    passes = [_one_pass(step, x, place, backwards=backwards) for place, backwards in enumerate(directions)]
    every, *lasts = (b.concat(parts, -3) for parts in zip(*passes, strict=True))
    if batch_first:
        return b.permute(every, (2, 0, 1, 3)), *(b.permute(last, (1, 0, 2)) for last in lasts)
    return every, *lasts
