"""Every number that trades effort for tightness. None of them can make a bound wrong.

Work is counted in the multiplications of a dense float64 matrix product that take as long, so that results
repeat. Sizes are counted in the entries of a tensor.
"""

# Linear bounds on a region.

# The ellipsoid of a whole network. A capacity is (width, entries, unrolled), as in the planner's `Capacity`.

# What a certificate may ask of `verify`. To lower one of these, or drop a resolution, is to refuse old ones.
ELLIPSOID_ATTEMPTS = 4
ELLIPSOID_WIDEST = (2048, 2**27, 2048)
ELLIPSOID_MOST_WORK = 1.5e13
ELLIPSOID_RESOLUTIONS = (256, 128, 64, 48, 32, 24, 16, 12, 8)

ELLIPSOID_STEP_WORK, ELLIPSOID_FREQUENCY_WORK = 5e6, 15_000
"""What a step costs however small it is, and what it costs a trial at each frequency."""

ELLIPSOID_QUICK_CAPACITY = (1024, 2**23, 128)
ELLIPSOID_QUICK_WORK, ELLIPSOID_QUICK_WORK_PER_NODE = 4e9, 2e7
"""What the default's proof may cost."""
ELLIPSOID_QUICK_CLIMBS, ELLIPSOID_QUICK_COLUMNS = 6, 6
ELLIPSOID_QUICK_CLIMB_WORK, ELLIPSOID_QUICK_CLIMB_WORK_PER_STEP = 1e9, 1e7
"""The default also climbs the dual on a plan that costs no more."""

ELLIPSOID_CAPACITIES = ((2048, 2**27, 128), (1024, 2**25, 128), (512, 2**22, 128), (128, 2**18, 128))
"""`--tight` tries them in turn until a proof is affordable."""
ELLIPSOID_UNROLLED_CAPACITY, ELLIPSOID_UNROLLED_WORK = (2048, 2**26, 2048), 1.5e11
"""For a second plan, which follows small feature maps entry by entry."""
ELLIPSOID_COVERING_WORK = 3e11
"""Under `--any-size`, a finer grid than this affords would take off less than a thousandth for each layer."""
ELLIPSOID_FREQUENCIES, ELLIPSOID_TUNED_FREQUENCIES = 2**18, 2**12
"""On a covering grid. Choices that suit a coarse one also suit a fine one, which then only proves them."""
ELLIPSOID_COVERING_FREQUENCY_WORK = 1e5
"""What one such frequency costs in all the steps of a small plan."""
ELLIPSOID_SHARE, ELLIPSOID_SHARE_BEFORE_BRANCHING, ELLIPSOID_CLIMBING_SHARE = 0.6, 0.35, 0.7
"""The search's share of the time that is left, and the ascent's share of that."""
ELLIPSOID_PROOFS = 3
"""A plan is tried only if the clock leaves time to prove it this often."""
ELLIPSOID_ALL_PROOFS_WORK = 6e12
"""For the proofs of what the ascent suggests."""
ELLIPSOID_SINGLE_PRECISION_WORK = 2e9
"""A plan that costs more is searched in float32."""

ELLIPSOID_ASCENTS = ((2e9, 16, 120), (1e11, 8, 120), (1e12, 4, 90), (float("inf"), 3, 60))
"""For plans up to this much work, the columns and the climbs of the ascent."""
ELLIPSOID_FEWEST_COLUMNS, ELLIPSOID_FEWEST_CLIMBS = 2, 30
ELLIPSOID_CLIMBING_ENTRIES, ELLIPSOID_WORK_PER_ENTRY = 1.5e8, 8
"""All climbs together may fill this many entries, and one more for so much of the plan's work."""
ELLIPSOID_DIRECTIONS = 256
"""The most margins that are tuned for. All are proved."""

ELLIPSOID_POLISH_WORK = 1.2e11
ELLIPSOID_FEWEST_EVALUATIONS, ELLIPSOID_MOST_EVALUATIONS = 12, 450
ELLIPSOID_PATIENCE, ELLIPSOID_LEAST_GAIN = 30, 2e-4
"""A stage of L-BFGS ends once so many evaluations gain less."""
ELLIPSOID_CLOSE_ENOUGH = 1e-3
"""A search ends this near to the figure that the ascent shows to be out of reach."""

ELLIPSOID_TRAINING_CAPACITIES = ((1024, 2**25, 128), (512, 2**22, 128), (128, 2**20, 128), (32, 2**18, 32))
ELLIPSOID_TRAINING_WORK = 1e10
"""Training tries those in turn until a pass costs no more."""
ELLIPSOID_TORUS_WORK, ELLIPSOID_FEWEST_FIBRES, ELLIPSOID_MOST_FIBRES = 8e8, 4, 128
"""What one such pass may spend on each run of convolutions, and at how many frequencies."""
ELLIPSOID_FIRST_POWER_STEPS, ELLIPSOID_POWER_STEPS = 30, 2
"""For the norm of a layer that is too wide for training's plan."""
