"""The serving end of a call. It runs in a worker process."""
