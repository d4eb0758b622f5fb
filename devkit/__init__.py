"""Base images, real projects and task makers, shared by the demo, the tests and the benchmarks."""
