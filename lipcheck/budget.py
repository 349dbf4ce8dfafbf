"""Every number that trades effort for tightness. None of them can make a bound wrong.

Work is counted in the multiplications of a dense float64 matrix product that take as long, so that results
repeat. Sizes are counted in the entries of a tensor.
"""

# Linear bounds on a region.

# The ellipsoid of a whole network.
