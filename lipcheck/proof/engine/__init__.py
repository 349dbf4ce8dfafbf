"""Bounds on the variables of a program, over many regions at once, and the trees that split a region.

Every tensor here is flat, in float64, with the regions on its first axis. Nothing here knows an operator.
"""
