"""One NumPy array to a message, between two Python processes."""
