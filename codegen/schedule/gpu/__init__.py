"""The schedules that use a GPU's ordinary cores, and the planner of its kernels."""
