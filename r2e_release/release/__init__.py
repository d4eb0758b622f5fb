"""Manifests, checksums, card, report and diff of a release."""
