"""Sandboxes for sites where only Apptainer itself may make namespaces: each is an Apptainer instance.

Nothing of ours can enter one, so every request is an `apptainer exec` that uses the image's sh, env and tar.
"""
