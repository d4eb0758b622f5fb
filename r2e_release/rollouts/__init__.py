"""Census and export of Harbor runs."""
