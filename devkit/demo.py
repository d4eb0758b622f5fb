"""`python -m devkit.demo FOLDER debian|registry` writes the demo's source and prints its config's path."""

import sys
from pathlib import Path

from devkit.bases import debian_base
from devkit.demo_source import write_demo_source

if __name__ == "__main__":
    folder, origin = sys.argv[1:]
    print(write_demo_source(Path(folder), debian_base() if origin == "debian" else None))
