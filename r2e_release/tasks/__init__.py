"""Sources, the task model, selection, and the patches that make a task offline."""
