"""Data, training, checkpoints, metrics, reports and the command line."""

from allaprima._short_names import alias_module

alias_module(__name__)
