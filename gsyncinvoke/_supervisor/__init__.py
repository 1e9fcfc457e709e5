"""The process that keeps workers alive."""
