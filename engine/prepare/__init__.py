"""Conversion of published datasets to the directory layouts that training reads, and content extraction."""
