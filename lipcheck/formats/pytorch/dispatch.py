"""The base of whatever watches torch's operators as a module runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class EagerDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it would import it, which takes seconds."""
        return False
