"""Parses and renders: the only place that prints or exits."""
