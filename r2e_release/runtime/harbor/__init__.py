"""Harbor's environment for a release: `r2e_release.runtime.harbor:ApptainerEnvironment`."""

from r2e_release.runtime.harbor.environment import ApptainerEnvironment

__all__ = ["ApptainerEnvironment"]
