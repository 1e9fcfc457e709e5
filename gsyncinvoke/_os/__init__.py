"""Child processes, process trees, unpatched primitives and the log."""
