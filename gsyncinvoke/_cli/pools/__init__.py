"""The commands for pools."""
