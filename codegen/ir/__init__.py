"""What the passes hand to each other: formulas, expressions, tasks and kernels."""

from .nodes import *  # noqa: F403
