"""What oracle and nop cannot show: leaks, replay, tampering and the terminal."""
