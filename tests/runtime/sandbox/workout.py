"""workout.py FOLDER IMAGE: use a sandbox in each way that a trial does, then print the site's profile."""

import json
import os
import socket
import sys
from pathlib import Path

from r2e_release.runtime.base.architecture import host_architecture
from r2e_release.runtime.base.files import sha256_file
from r2e_release.runtime.base.records import dump
from r2e_release.runtime.model.grading_plan import GradingPlan
from r2e_release.runtime.model.route import Image, Route, Stores, TaskInfo
from r2e_release.runtime.model.sandbox_spec import ExecResult, Mount, SandboxSpec
from r2e_release.runtime.model.taskfiles import TaskFile
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.runner import Runner

SLEEPERS = "ps | grep -o 'sleep 90[0-9]'"
SOLVE = """#!/bin/sh
[ -e /setup_files/secret ] || echo fixed > /tmp/work
rm -r /old; rm /bin/cut; sleep 904 &"""
TEST = f"""#!/bin/sh
grep -q fixed /tmp/work && [ ! -e /old ] && [ -e /bin/cut ] && [ -e /setup_files/secret ] && ! {SLEEPERS}
echo $(($? == 0)) > /logs/verifier/reward.txt"""

os.environ["R2E_RELEASE_LOG_SHARE"] = "1M"
folder, image = map(Path, sys.argv[1:])
with Site.open(folder / "scratch") as site, site.temporary() as own:
    (own / "given").mkdir()
    (own / "given/file").write_bytes(b"\0\xff")
    with site.start(SandboxSpec(image, mounts=(Mount(own / "given", "/given"),))) as sandbox:
        sandbox.put({"run.sh": TaskFile(b"#!/bin/sh\ncat; echo $A >&2; exit 3", 0o755)}, "/task")
        sandbox.upload(own / "given/file", "/task/renamed")
        result = sandbox.exec("./run.sh", cwd="/task", env={"A": "'$b'"}, stdin=b"typed")
        assert result == ExecResult(3, b"typed", b"'$b'\n"), result
        assert sandbox.exec("rm -r /root && ln /task/renamed /task/twin && ! touch /given/new").status == 0
        sandbox.save_layer(own / "layer")
    with site.start(SandboxSpec(image, layers=(own / "layer",))) as sandbox:
        assert sandbox.exec("test ! -e /root && test ! -e /given && { sleep 901 & }").status == 0
        assert sandbox.exec("setsid sleep 902 & sleep 903", timeout=0.5).timed_out
        assert sandbox.exec(SLEEPERS).stdout == b"sleep 901\n"
        assert sandbox.exec("kill -9 -1; ln /task/twin /task/third; hostname").stdout == b"sandbox\n"
        with socket.create_server(("127.0.0.1", 0)) as server:
            refused = sandbox.exec(f"nc 127.0.0.1 {server.getsockname()[1]}", timeout=120)
        assert (b"refused" if site.cut == "none" else b"not supported") in refused.stderr, refused
        sandbox.download("/task", own / "back")
        assert {(own / "back" / name).read_bytes() for name in ("renamed", "twin", "third")} == {b"\0\xff"}
        assert sandbox.exec("truncate -s 9M /task/log").status == 0
        assert not sandbox.download("/task", own / "cut")
        assert (sandbox.read_file("/bin/busybox", 4), sandbox.read_file("/absent")) == (b"\x7fELF", None)

    digest = sha256_file(image)
    images = {"environment": Image(image.name, digest, digest, host_architecture())}
    route = Route(
        TaskInfo("task", ""), images, grading=GradingPlan("isolated", hidden=("/setup_files/secret",))
    )
    texts = {"solution/solve.sh": SOLVE, "tests/test.sh": TEST, "setup_files/secret": "secret"}
    texts["setup_files/setup.sh"] = "#!/bin/sh\nmkdir /old; touch /old/file"
    files = {path: TaskFile(text.encode(), 0o755) for path, text in texts.items()}
    trial = Runner(site, Stores(image.parent, own, own, own / "layers")).run(route, files, "oracle")
    assert trial.rewards == {"reward": 1}, trial
    print(json.dumps(dump(site.profile(host_architecture()))))
assert not list(site.scratch.glob("run/*"))
