"""How a converter of any format declines."""

from lipcheck.ops.base import Obstacle


class NoRule(Exception):
    """Raised by a converter for a form of its operator that it does not cover."""

    def __init__(self, reason: str, status: Obstacle = "unsupported") -> None:
        super().__init__(reason)
        self.reason, self.status = reason, status
