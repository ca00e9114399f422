"""`share` and `cache`, the two faces of the native table."""
