"""Whole runs of real jobs: ringfeed beside the stock loader and its peers."""
