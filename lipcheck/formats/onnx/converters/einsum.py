"""Einsum, as diagonals, sums, transpositions and matrix products."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from lipcheck.formats.onnx.converters.reductions import reduced_axes
from lipcheck.formats.onnx.step import Entry, OnnxNode, converts
from lipcheck.graph import Const, Value
from lipcheck.ops import Builder, Operand
from lipcheck.ops.builder import number

Term = tuple[Operand, list[str]]
"""A tensor, with a letter for each axis. The axes that an ellipsis covers are numbered from the last."""


def _letters(term: str, rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    covered = [f".{place}" for place in reversed(range(rank - len(before + after)))] if dots else []
    letters = [*before, *covered, *after]
    if len(letters) != rank:
        raise ValueError(f"'{term}' does not describe a tensor of rank {rank}")
    return letters


def _output_letters(written: str | None, terms: Sequence[Term]) -> list[str]:
    uses = Counter(letter for _, letters in terms for letter in letters)
    covered = sum(letter.startswith(".") for letter in uses)
    if written is None:
        written = "..." + "".join(sorted(letter for letter, n in uses.items() if n == 1 and letter.isalpha()))
    return _letters(written, len(written.replace("...", "")) + covered * ("..." in written))


def _simplified(b: Builder, term: Term, needed: Sequence[str]) -> Term:
    """With the diagonal taken of each repeated letter, and summed over those that nothing else needs."""
    x, letters = term
    while repeated := [letter for letter, n in Counter(letters).items() if n > 1]:
        first, second = [axis for axis, letter in enumerate(letters) if letter == repeated[0]][:2]
        x = b.move("diagonal", partial(torch.diagonal, dim1=first, dim2=second), x)
        letters = [
            *(letter for axis, letter in enumerate(letters) if axis not in (first, second)),
            repeated[0],
        ]
    summed = [axis for axis, letter in enumerate(letters) if letter not in needed]
    return b.reduce("sum", x, summed, keep=False), [letter for letter in letters if letter in needed]


def _arranged(b: Builder, term: Term, order: Sequence[str]) -> Operand:
    return b.permute(term[0], [term[1].index(letter) for letter in order])


def _contracted(b: Builder, left: Term, right: Term, needed: Sequence[str]) -> Term:
    shared = [letter for letter in left[1] if letter in right[1]]
    batch, inner = [c for c in shared if c in needed], [c for c in shared if c not in needed]
    rows, columns = ([c for c in term[1] if c not in shared] for term in (left, right))
    x, y = _arranged(b, left, batch + rows + inner), _arranged(b, right, batch + inner + columns)
    lead = len(batch)
    row_shape, column_shape = x.shape[lead : lead + len(rows)], y.shape[lead + len(inner) :]
    x = b.reshape(x, (*x.shape[:lead], math.prod(row_shape), -1))
    y = b.reshape(y, (*y.shape[:lead], -1, math.prod(column_shape)))
    product = b.matmul(x, y) if inner else b.mul(x, y)
    return b.reshape(product, product.shape[:lead] + row_shape + column_shape), batch + rows + columns


def _sum_of_products(b: Builder, x: Operand, y: Operand, axes: Sequence[int]) -> Operand:
    """(x * y).sum(axes) as a matrix product, without its axes of length 1. Axes count from the end."""
    terms = []
    for each in (x, y):
        long = [axis for axis in range(-len(each.shape), 0) if each.shape[axis] > 1]
        terms.append((b.reshape(each, [each.shape[axis] for axis in long]), list(map(str, long))))
    left, right = terms
    wanted = sorted({*left[1], *right[1]} - set(map(str, axes)), key=int)
    left, right = _simplified(b, left, wanted + right[1]), _simplified(b, right, wanted + left[1])
    return _arranged(b, _contracted(b, left, right, wanted), wanted)


def as_dense(step: OnnxNode, products: Mapping[Entry, tuple[Value, Const]]) -> Operand | None:
    """A sum over the product of an activation and a stored matrix, along an axis that both have."""
    factors = products.get(step.entry(0)) if step.schema and step.op in ("ReduceSum", "ReduceMean") else None
    if not factors or any(entry and entry.values for entry in step.entries[1:]):
        return None
    b, shape, axes = step.b, step[0].shape, [axis - step.rank for axis in reduced_axes(step)]
    if not any(all(len(x.shape) >= -axis and x.shape[axis] > 1 for x in factors) for axis in axes):
        return None
    b.begin(b.name)
    b.restated.update(step.entry(0).values)
    y = _sum_of_products(b, *factors, axes)
    if step.op == "ReduceMean":
        y = b.div(y, number(math.prod(shape[axis] for axis in axes)))
    lengths, keeps = enumerate(shape, -len(shape)), step.flag("keepdims")
    return b.reshape(y, [1 if i in axes else n for i, n in lengths if keeps or i not in axes])


@converts("Einsum", layer=True)
def einsum(step: OnnxNode) -> Operand:
    inputs, arrow, output = step.attr("equation").replace(" ", "").partition("->")
    terms = [
        (x, _letters(text, len(x.shape))) for x, text in zip(step.operands, inputs.split(","), strict=True)
    ]
    wanted = _output_letters(output if arrow else None, terms)

    def needed_after(place: int) -> list[str]:
        return wanted + [letter for _, letters in terms[place + 1 :] for letter in letters]

    result = _simplified(step.b, terms[0], needed_after(0))
    for place in range(1, len(terms)):
        right = _simplified(step.b, terms[place], needed_after(place) + result[1])
        result = _contracted(step.b, result, right, needed_after(place))
    return _arranged(step.b, result, wanted)
