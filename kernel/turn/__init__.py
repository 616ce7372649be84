"""The turn runner: the child that asks the model and runs its calls."""
