"""Work queues and streams, beside their peers."""
