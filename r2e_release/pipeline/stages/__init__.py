"""One module per stage. Each takes the build as the earlier ones left it."""

STAGES = ("source", "select", "patch", "fetch", "images", "wheelhouse", "validate", "package", "smoke")
