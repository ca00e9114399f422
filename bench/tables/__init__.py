"""`ringfeed.cache` and `ringfeed.share`, in whole jobs."""
