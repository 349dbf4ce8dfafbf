import os


def seeds(count):
    """Enough for every kind of case that the test derives from its seed. LIPCHECK_SEEDS sets another."""
    return range(int(os.environ.get("LIPCHECK_SEEDS", count)))
