"""Replaces dense layers and their activations by `Equilibrium` layers."""
