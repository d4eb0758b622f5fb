"""The batch script of one submission."""

from __future__ import annotations

import re
import shlex
import sys
from pathlib import Path

from r2e_release.pipeline.slurm.options import SlurmOptions

_MEGABYTES = {"": 1, "K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}


def batch_script(options: SlurmOptions, folder: Path) -> str:
    settings = {
        "partition": options.partition,
        "account": options.account,
        "qos": options.qos,
        "time": options.time,
        "cpus-per-task": options.cpus,
        "mem": options.memory and _megabytes(options.memory),
    }
    directives = [f"--{name}={value}" for name, value in settings.items() if value] + list(options.options)
    fields = {
        "directives": "\n".join(f"#SBATCH {directive}" for directive in directives),
        "setup": "\n".join(options.setup) or "# The configuration has no slurm.setup lines.",
        "python": shlex.quote(options.python or sys.executable),
        "folder": shlex.quote(str(folder)),
    }
    template = Path(__file__).with_name("job.sh.in").read_text()
    return re.sub(r"@(\w+)@", lambda match: fields[match[1]], template)


def _megabytes(size: str) -> str:
    """sbatch takes neither `1.5G` nor `64 GiB`."""
    number = size.upper().rstrip("KMGTIB ")
    unit = size.upper().removeprefix(number).strip()[:1]
    return f"{round(float(number) * _MEGABYTES[unit])}M"
