"""Reads a live module into a Graph, from one recorded forward pass."""

from lipcheck.formats.pytorch.record import record_module, record_parts, uses_of_sizes

__all__ = ["record_module", "record_parts", "uses_of_sizes"]
