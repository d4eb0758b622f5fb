"""One trial of one task by Harbor's rules: prepare, start, act, grade."""
