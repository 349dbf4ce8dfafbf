"""Reads a live module into a Graph, from one recorded forward pass."""
