"""From the rounds to tables and charts."""
