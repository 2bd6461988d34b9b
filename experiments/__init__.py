"""Experiments that test the papers' claims. Each is one command that runs at any scale."""
