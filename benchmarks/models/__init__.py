"""One source for each architecture, which serves every framework `fw`."""
