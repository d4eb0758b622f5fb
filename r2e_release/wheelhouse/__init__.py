"""Wheels per task, image and architecture."""
