"""Networks and losses of both papers. No I/O and no training loop."""
