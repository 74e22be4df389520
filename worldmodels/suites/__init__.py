"""`wm bench`: a published suite of tasks, each run for several seeds and scored at fixed steps."""
