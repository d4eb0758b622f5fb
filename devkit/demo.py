"""`python -m devkit.demo OUT debian|registry` writes the demo's source beside OUT, and builds it there."""

import shlex
import subprocess
import sys
from pathlib import Path

from devkit.bases import debian_base
from devkit.demo_source import write_demo_source
from devkit.web_server import web_server

if __name__ == "__main__":
    out, origin = sys.argv[1:]
    folder = Path(f"{out}.source")
    with web_server(folder / "web") as web:
        config = write_demo_source(folder, debian_base() if origin == "debian" else None, web)
        command = ["r2e-release", "build", str(config), "--out", out]
        print(f"==> {shlex.join(command)}", file=sys.stderr)
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    activate = shlex.quote(str(Path(__file__).parents[1] / ".venv/bin/activate"))
    print(
        done.stdout.replace("\n  cd ", f"\n  source {activate}  # for harbor and r2e-release\n  cd "), end=""
    )
    sys.exit(done.returncode)
