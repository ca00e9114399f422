"""Whole data loaders, from samples to the trainer."""
