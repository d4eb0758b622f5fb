"""Dockerfile -> build plan -> root filesystem -> SIF."""
