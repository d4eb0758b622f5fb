"""Configuration, lock, order of stages, work folder, executors."""
