"""Helpers for the tests of the translate command."""

import numpy as np

from allaprima.engine.translate import main

EXACT = {"device": "cpu", "precision": "fp32"}


def translate(run, arguments):
    main([str(run), "--device", "cpu", "--precision", "fp32", *arguments.split()])


def compute_error(actual, expected):
    """Return the mean absolute difference."""
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()
