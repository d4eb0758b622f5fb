"""A rootless Apptainer sandbox that stays up between commands."""
