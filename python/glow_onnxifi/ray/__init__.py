"""Models on Ray: a predictor for Ray Data, and a model whose weights are spread over actors."""

from .._extras import require

require("ray", "ray")

from .predictor import Predictor  # noqa: E402
from .sharded import ShardedSession  # noqa: E402

__all__ = ["Predictor", "ShardedSession"]
