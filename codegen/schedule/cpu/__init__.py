"""The schedules of the C backend."""
