"""Writes `report.html` and TensorBoard events. This module imports nothing, so that the command's --help is fast."""
