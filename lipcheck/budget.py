"""The numbers that trade effort for tightness. None of them can make a bound wrong.

Work is counted in the multiplications of a dense float64 matrix product that take as long, so that results
repeat. Sizes are counted in the entries of a tensor.
"""

from typing import NamedTuple

# What things cost.

ENTRY_WORK = 20
"""One pass over one entry of a tensor."""
STEP_WORK = 2e5
"""One pass through one step of a program, however small."""
SLOW_PRODUCT_WORK = 5
"""One multiplication of a float64 convolution."""
PATCH_COST, PATCH_WORK = 3, 2e4
"""An entry of a patch beside one of a whole row, and a patch's own cost in each step."""
TUNING_STEP_WORK, TUNED_NEURON_WORK = 5e7, 150 * ENTRY_WORK
"""A step of tuning however few the cells, and for each neuron of each."""
RUN_ENTRY_WORK, RUN_NODE_WORK = 30, 500_000
"""To run a graph with its gradient: for an entry, and for a node however small."""
RUN_CONV_WORK, UNFOLDING_WORK = 50_000, 10
"""A convolution in float64 takes its samples one by one, and copies the input for each tap. 3-d is slower."""
SOLVER_ITERATIONS = 100
"""Of a usual solver, for a value and its gradient."""
ITERATION_NODES, ITERATION_ENTRY_WORK = 2, 200
"""A solver's own arithmetic in each of them."""

# Memory.

BATCH_ENTRIES = 2**18
"""What fits a cache."""
FORM_ENTRIES = 2**24
"""The generators of one variable in one region."""
CELL_ENTRIES, MOST_CELLS, MOST_BATCHES = 2**22, 512, 16
"""For a batch of cells, and the batches of a round."""
TRACED_ENTRIES, TINY_CONVOLUTION = 2**20, 2**14
"""A matrix of this size is quicker than tracing an operator, and than convolving one row at a time."""
TREE_BYTES = 2**30
MOST_ENTRIES_TRACKED = 20_000_000
"""Past this size of a tensor, an l2 bound keeps one number for it, not one for each entry."""

# The clock, and when to stop.

QUICK_SHARE, RANGES_SHARE, LINEAR_SHARE = 0.25, 0.3, 0.25
"""Of the time that is left: for the first witness, for tuning ranges, and for linear bounds."""
NEGLIGIBLE_GAP = 1e-4
GRACE = 2.0
"""Seconds that the default methods get in any case, so that a slow start does not cost their bound."""
SMALL_MODEL = 1e6
"""In multiplications."""

# Norms of layers.


class GridLimits(NamedTuple):
    """For the frequencies of one convolution."""

    resolution: float
    entries: int
    flops: float
    overshoot: float
    """How far a costly covering grid may rise above the supremum before a finer one is worth its cost."""


USUAL_GRID = GridLimits(resolution=64, entries=2**22, flops=2.5e10, overshoot=1e-3)
REFINED_GRID = GridLimits(resolution=2048, entries=2**24, flops=3e11, overshoot=1e-6)
LATE_GRID = GridLimits(resolution=16, entries=2**20, flops=2e9, overshoot=1e-2)
SMALL_ORDER = 96  # up to this order a full eigendecomposition is cheaper than Lanczos
LARGE_ORDER = 1024
LANCZOS_ENTRIES = 2**25
LEAST_WORK_TO_REFINE = 1e10
TRIAL_RESOLUTION = 20
CHEAP_PRODUCT = 4e6  # multiplications per product, below which Python's overhead is the larger cost
LOOP_SMALL, LOOP_MOST_NEURONS, LOOP_MOST_WORK = 512, 4096, 1e11
"""A convolutional loop with more entries than the first goes by frequency. No larger one is written out."""
LOOP_WIDEST_SCATTERED, LOOP_WIDEST_NEIGHBOUR = 1024, 2**14
"""A wider loop, or tensor beside one, is not bounded together with it."""
LOOP_WORK, LOOP_TIGHT_WORK, LOOP_SURE_WORK, LOOP_STEP_WORK = 1e11, 1e12, 3e9, 1e7
"""For one multiplier. The third is spent whatever the clock says, and the last by a step however small."""
LOOP_STEPS, LOOP_USUAL_STEPS, LOOP_FEWEST_STEPS = 80, 15, 3
LOOP_FEWEST_FREQUENCIES, LOOP_MOST_FREQUENCIES, LOOP_TRAINED_FREQUENCIES = 3, 32, 8

# Runs and blocks that are bounded as one operator. Stored certificates rest on these.

FUSED_ENTRIES = 3_000_000
FUSED_PRODUCTS = 300_000_000
RUN_NODES = 64
FORMULA_NODES = 256
FORMULA_WORK = 3_000_000
"""Cells times nodes, for all the functions of one variable in a graph. Each gets the next at least."""
LEAST_FORMULA_WORK = 60_000
FEWEST_CELLS, FORMULA_CELLS = 64, 4096
"""For each entry of the constants. Other entries get cells of their own if each can have the second."""
FORMULA_ROUNDS = 24
"""Each narrows a cell by three bits, so these reach a kink at a float64."""
ROUND_CELLS = 1000
"""A round takes as long as so many cells, however few it has."""
FORMULA_GAP = 1e-4
MOST_INPUTS_APART = 8
WORTH_A_METHOD = 1e-5
"""A bound that is lower by a smaller share only allows for less rounding."""
BLOCK_NODES = 96
BLOCK_KINKS = 6
"""In one block, counting those with one test once."""
PARALLEL_TERMS = 8
SANDWICH_NEURONS = 8192

# Linear bounds on a region.

DEFAULT_WORK, TIGHT_WORK = 1e10, 2e11
WORK_ON_A_RANGE = 5e10
"""The least for the longest row of a Jacobian, on a bounded region."""
FEWEST_PASSES = 16
"""A graph is lowered as far as the work would take a vector this often."""
INTERVAL_PASSES = 8
"""What the intervals and one backward bound cost."""
ZONOTOPE_SHARE = 0.3
POLYGON_PIECES = 15
NEWTON_STEPS, SQUARINGS, PERRON_STEPS = 3, 3, 6
"""To share a row between a ball and its box, for an ellipsoid's longest axis, and for a cell's l2 norm."""
MOST_SLACK = 5e-4
"""Past this share of a range, roundoff gets symbols of its own."""

# Tuning slopes.

TUNING_WORK = 4e11
"""For all the ranges of a program."""
TUNING_STEPS, CELL_TUNING_STEPS, FEWEST_TUNING_STEPS = 20, 10, 6
TUNING_RATES = (0.2, 0.03, 0.2, 0.3)
"""For the slopes below and above, the log of the ellipsoid's multiplier, and the splits' multipliers."""
BISECTIONS = 5

# Trees for the Jacobian.

TREE_WORK = 1.5e11
"""One or two minutes of one core."""
QUICK_TREE_WORK = 8e9
"""After this, the long search for a witness is worth its time."""
UNASKED_TREE_SHARE = 0.1
"""For a gate without a gap on many inputs, where branching seldom decides."""
TREE_SEARCH_SHARE = 2 / 3
"""Of the time that is left. The rest is for the replay."""
FEW_INPUTS = 16
CELL_WORK = 2**30
"""For one method on one cell."""
VALUE_SYMBOLS, DERIVATIVE_SYMBOLS = 16, 64
"""For each elementwise step."""
BACKWARD_DEPTH, BACKWARD_NEURONS = 4, 8
"""A cell gets backward bounds from so many elementwise steps, if its parent had so many unstable neurons."""
REGRESSED_CUTS, REGRESSED_NEURONS, RIDGE = 8, 64, 0.05
FEASIBILITY_STEPS, CENTRING = 24, 0.15
LIPSDP_NEURONS, LIPSDP_WITH_FEW_INPUTS, LIPSDP_RANK = 24, 90, 6
"""It is tried from this many unstable neurons. A split of one of few inputs settles many for less."""
KINK_SHARE, CROWD = 0.25, 24
"""A kink is cut if it has that share of the best input's score, while so few neurons are unstable."""
STALL_FAVOUR, STALL_FADING = 2.0, 0.5
"""Each split that settled no neuron favours kinks by this factor. Any other takes back that share of one."""
LIPSDP_MOMENTUM = 0.5
LIPSDP_NOISE = 0.03
LIPSDP_STIFFEST = 1e-3
"""The least r, for the multiplier of a neuron with one slope. Rounding grows as r shrinks."""
LIPSDP_INFLATIONS = (0.004, 0.03, 0.2, 1.0, 4.0, 40.0)

# Limits on slopes and outputs.

DECISION_WORK = 4e11
"""For one tree, without a timeout."""
CASE_SEARCH_SHARE = 0.75
"""Of the time that is left. The rest is for the replay, which tunes nothing."""
EXACT_ENTRIES, MOST_EXACT_CELLS = 2**15, 32
"""The weights that one pass in decimals may multiply, and the cells of a batch that get such passes."""
SLIVER = 1e-9
"""A neuron whose range passes a kink by less than this share of it gets such a pass."""
MOST_ENTRIES_BY_LINES = 16
"""A line of the Jacobian that is no longer gets a backward bound for each entry."""
MIXING_STEPS, MIXING_RATE = 12, 2.0
"""To mix a case's conditions by their lines."""
CASE_TUNING_STEPS, MIX_TUNING_RATE, TUNING_REACH = 14, 0.7, 1.5
"""A cell is tuned if it lacks less than that many times what its neurons' lines lose."""
FEWEST_TUNED_CELLS = 32
"""In a batch, where the inputs are few."""
PROGRAMME_NEURONS = 4
"""A cell with no more unstable neurons gets a linear programme, as does one with a cut."""
NEURON_FAVOUR = 0.7
"""What a neuron's loss counts beside an input's share of all losses."""
CASE_SEARCH = 2e9, 2048, 64, 40
"""For the inputs deepest in each case: the work, and the most samples, climbers and steps."""
SEARCH_SHARE_OF_A_TREE, ROUNDS_TO_A_CLIMB = 0.1, 8
"""That search is repeated as a tree grows, and climbs from the cells' points in between."""
CONFIRMED_AT_ONCE, MOST_UNCONFIRMED = 4, 24
"""The tries on the model itself for one suspect input, and the suspects after which a limit is given up."""

# Trees for the longest row.

MOST_ROWS, MOST_ROW_ROUNDS = 32, 32
ROW_PATIENCE, LEAST_ROW_GAIN = 6, 1.002

# Steep slopes.


class SearchSize(NamedTuple):
    work: float
    step_work: float
    starts: tuple[int, int]
    steps: tuple[int, int]
    """The fewest and the most."""
    population: int
    generations: int
    pattern_work: float


QUICK_SEARCH = SearchSize(2e9, 1e7, (1, 32), (3, 30), 256, 12, 4e10)
THOROUGH_SEARCH = SearchSize(2e11, 3e7, (4, 256), (12, 400), 4096, 80, 4e11)
PATTERN_REACHES, PATTERN_REALISED = (1e-3, 1e-6), 0.01
MOST_ACTIVATIONS = 150_000_000
"""That one pass may keep for its gradient."""
END_WORK, MOST_END_WORK, SUBSET_COST = 300, 4e7, 8
"""To keep one entry of a secant's ends in step, for all of them, and the factor in a property's region."""
MOST_SOLVING = 2e10
"""Less than for other graphs, as a hard solve can take ten times the iterations that are counted."""
WIDEST_SECANT = 0.3
LEAST_SLOPE_GAIN = 1e-6
"""A secant that beats the best by less is not worth its allowance for rounding, which is dear to find."""
RESAMPLED_INPUTS, MOST_RESAMPLING = 32, 2.5e10
"""With no more inputs than this, resampling finds what no gradient points to."""
LEAST_POPULATION, OVERRUN = 16, 6
"""A smaller population finds nothing, so this one may take that many times its share of the work."""
CHILDREN_OF_A_PARENT, FRESH_SHARE, CLIMBING_ROUNDS = 16, 0.25, 12
GAINS_WORK, MOST_GAINS_WORK, GAINS_ROUNDS = 2e9, 1e11, 8
"""For the samples, whatever the clock says; and for all rounds or secants of a large model."""
GAINS_INPUT_WORK = 100
START_SCALES = (0.1, 1.0, 0.0, 0.3, 3.0, 0.01, 10.0, 1.0)
ANCHOR_ENTRIES, FEWEST_ANCHORS = 512, 8
ANCHOR_ROUNDS = 300

# Radii.

MOST_SAMPLES, SAMPLES_ENTRIES = 256, 2**22
"""In a block, which falls to one rank, and for their inputs and scores."""
PASS_ENTRIES = 2**20
"""For the activations of a batch that goes through the graph."""
ATTACK_STEP_WORK, MOST_ATTACKED_RIVALS = 1e8, 9
SEEK_STEPS, PRESS_STEPS, ATTACK_STARTS = 10, 25, 2
BALL_WORK, RADII_WORK, TIGHT_RADII = 6e10, 6e11, 4
"""For one bound on one sample, and for the search for all their radii. `tight` multiplies both."""
MOST_RADIUS_TRIALS, MOST_TUNED_RIVALS = 5, 32
MARGIN_TREE_WORK, MOST_WORK_TO_TUNE_RANGES = 6e10, 5e8
HOPELESS_LOSS = 4.0
"""A bound that loses this many times the margin is past saving."""
FREE_SIDE = 0.2
"""How much a neuron's gap counts on the side where its slope can be tuned."""
MOST_DIRECTION_ENTRIES = 20_000_000
LOOSE_PRODUCT = 30
"""Past this many times the bound, the product of the layers is too coarse to carry roundoff."""
ROUNDOFF_TRIALS, FIRST_ROUNDOFF_BALL, WORTH_A_TRIAL = 6, 1.25, 0.03
RADII_GRACE, MOST_RADII_GRACE = 2.5, 15.0
"""The global radii get so many times the timeout, up to so many seconds."""
LINES_WORK, WIDENING_LINES_WORK = 2e8, 1e7
"""Beside the dual, a sample gets lines if they cost no more: at the radius asked for, and at others."""
LOOSE_RADII, PROBES = 0.2, 8
"""Or if the dual proves less than this share of the distance to a flip, on so many samples."""
LINES_PATIENCE, MOST_WIDENING_WORK = 3, 5e9
"""Then they are given up once they have gained nothing on so many, and widen radii only up to that cost."""
SAMPLES_WORK = 2e10
"""For lines, between two reports of progress."""

# The dual on l2 balls.

DUAL_WORK, DUAL_TREE_WORK = 1e12, 1e11
"""For one sample at one radius, and for one tree."""
DUAL_ENTRIES = 2**19
"""The neurons of a batch."""
SEGMENT_SHARES = (-0.3, -0.08, -0.02, 0.0, 0.02, 0.08, 0.3)
"""Where a smooth curve is cut, in shares of an entry's reach."""
DUAL_STEPS, WIDENING_STEPS, CELL_DUAL_STEPS = 50, 6, 10
DUAL_RATES, WARM_RATE = (0.15, 0.4, 0.1), 0.5
"""For the slopes, the multipliers' logs and the shares that are kept. A cell's are slower by that factor."""
FIRST_LOG = -1.0
DUAL_HOPE = 30.0
"""After k steps a pair is given up if it lacks this share of the radius over k^2."""
WIDENING, WIDENING_ROUNDS = 2.0, 3
"""Each round tries so many times the radius that is proved."""
WORTH_A_TREE = 0.9
"""The share of the radius that the dual must prove alone."""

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
ELLIPSOID_TAIL_WORK = 3e9
"""For the last layers alone, where all would cost more."""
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

ELLIPSOID_LONGEST_FUNNEL = 32
ELLIPSOID_QUICK_STIR, ELLIPSOID_QUICK_HEADROOM = 0.03, 1.45
ELLIPSOID_NARROWED_HEADROOM = 1.15
"""Where ranges fix some slopes, a few climbs come nearer the top, and less headroom is often better."""
ELLIPSOID_FIRST_STIR, ELLIPSOID_LAST_STIR = 0.1, 0.01
ELLIPSOID_LEAST_HEADROOMS = (1.25, 1.1, 1.02)
"""Tried in turn. A high one is safe where the ascent is still far from the top; a low one loses less."""
ELLIPSOID_BARRIERS = (3e-3, 5e-4, 1e-4)
ELLIPSOID_OVERSHOOT = 0.6
ELLIPSOID_SHARPNESS = 200
"""The norm that stands in for the largest of some terms, which has kinks."""
LBFGS_MEMORY = 40
LBFGS_LONGEST_STEP = 2.0
LBFGS_TRIALS = 14
"""A start from the ascent can lie at the edge of a cliff, where only a very short step helps."""

# The slope at samples.

PROFILE_ENTRIES, PROFILE_GPU_ENTRIES, PROFILE_MOST_SAMPLES = 2**23, 2**26, 256
"""For a batch: its inputs and the outputs of its layers. It lasts as long as its slowest sample."""
PROFILE_VECTORS = 16
"""How many vectors of the input's size a sample is taken to need."""
PROFILE_DENSE_SIDE, PROFILE_BACKWARD_SIDE, PROFILE_EXACT_SIDE = 12, 128, 1024
"""A Jacobian with so short a side is written out: in l2, there without tangents, and in other norms."""
PROFILE_RISK, PROFILE_RISK_IF_LARGE, PROFILE_LARGE_ENTRIES = 1e-4, 0.05, 2**21
"""The chance of missing the top singular value by 0.1%, for the worst spectrum."""
PROFILE_MOST_PASSES = 600
PROFILE_CLIMBS, PROFILE_CLIMB_STEPS = 16, 3
