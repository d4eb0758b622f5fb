"""Git mirrors of the pinned commits."""
