"""From a formula to tasks, and from a task to a cheaper one."""
