"""Reductions over points of a few coordinates, of which only nearby pairs matter.

Both sides are sorted along a curve, and a tile of rows visits only the leaves of a tree of boxes that some
row needs. Whether that pays depends on the data. So the dense kernels are launched too, and a probe on the
device lets one of the two run.

A `topk` has no dense kernels. A `nonzero` walks twice, to count and to list, and then sorts each row in
place.
"""

# ruff: noqa: F401

from .choice import is_worth_risking, schedule
from .kernels import MAX_RUN
from .problems import WITH_TESTS, Limits, Machine, Problem
