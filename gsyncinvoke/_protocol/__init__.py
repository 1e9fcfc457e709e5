"""What callers, workers and the supervisor share: frames, pickles and the table."""
