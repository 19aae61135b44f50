"""The CPU time of each feature through each interface, at three sizes: `make bench-scaling`."""
