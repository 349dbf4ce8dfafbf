"""The search for the multipliers of equilibrium layers."""
