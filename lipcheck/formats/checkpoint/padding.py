"""A stored kernel does not tell how it pads, and padding that copies entries can raise its norm."""

from lipcheck.graph import ConvGeometry, Shape

_REFLECTED_COPIES = 3
"""Reflection and wrapping, however wide, copy an entry at most once on each side."""


def worst_geometry(op: str, shape: Shape, padding: str | None) -> ConvGeometry | None:
    """One whose bounds hold for every `padding_mode` that is left. None where zero padding's do.

    If padding P makes at most c copies of an entry, |K P x| <= sqrt(c) sup |K(w)| |x| in l2, and the column
    sums grow by at most c. Replicating k - 1 entries for an axis of k taps makes k copies. An axis of one tap
    needs no padding, and torch pads a transposed convolution with zeros only.
    """
    if "transpose" in op or max(shape[2:], default=1) == 1 or padding in ("zeros", "circular"):
        return None
    copies = [
        1 if taps == 1 else _REFLECTED_COPIES if padding == "reflect" else max(_REFLECTED_COPIES, taps)
        for taps in shape[2:]
    ]
    ones = (1,) * len(copies)
    return ConvGeometry(ones, tuple((count - 1, 0) for count in copies), ones, padding_mode="replicate")


def padding_assumption(padding: str | None, *, listed: bool) -> str:
    """Where the layers are only `listed`, each has a figure for zero padding and one for the worst."""
    covered = {
        "zeros": "zero padding, by --padding",
        "circular": "circular padding that does not enlarge the output, by --padding",
        "reflect": "reflection padding, by --padding",
    }.get(str(padding), "zero, circular and reflection padding, and replication of k - 1 entries for k taps")
    if listed and not padding:
        covered = f"zero padding in `upper` and the product. A gate takes the figure for {covered}"
    return f"Kernels are bounded for every input size, and for {covered}."
