"""ringfeed beside its peers and the machine's limits. Run `make bench`, or `python -m bench`."""
