"""The code that runs inside a worker, beside the user's tasks and jobs."""
