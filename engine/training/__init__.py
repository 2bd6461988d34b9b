"""The `Recipe` base class and the training loop."""
