"""The trials in C++."""
