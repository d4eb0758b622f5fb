"""Turn a pool of Harbor tasks into a validated release for offline, rootless clusters."""

__version__ = "0.1.0"
