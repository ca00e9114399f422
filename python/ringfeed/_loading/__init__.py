"""The engine of both loaders: worker processes, the order of their tasks, and their state."""
