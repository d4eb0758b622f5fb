"""File operations on a root filesystem folder, whose links point anywhere and must be kept inside it."""
