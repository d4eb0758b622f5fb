import pytest

from devkit.images import base_image
from r2e_release.runtime.layers.stack import Stack
from r2e_release.runtime.model.sandbox_spec import SandboxSpec
from r2e_release.runtime.model.taskfiles import TaskFile
from r2e_release.runtime.sandbox.site import Site
from r2e_release.runtime.trial.bytecode_layer import has_pytest, save_bytecode

pytestmark = pytest.mark.system

PACKAGES = "usr/lib/python3/dist-packages"


def test_it_holds_the_bytecode_of_installed_modules_and_never_of_a_checkout(tmp_path):
    modules = {f"{PACKAGES}/plugin{number}.py": b"" for number in range(40)}
    runner = b"import sys; sys.path.append('/testbed'); import answer, " + b", ".join(
        b"plugin%d" % number for number in range(40)
    )
    files = {**modules, f"{PACKAGES}/pytest.py": runner, "testbed/answer.py": b"FIXED = True"}
    store, image = base_image("python")
    with Site.open(tmp_path) as site, site.start(SandboxSpec(store / image.file)) as sandbox:
        assert save_bytecode(sandbox, tmp_path / "idle") == ""
        sandbox.put({path: TaskFile(data) for path, data in files.items()}, "/")
        assert save_bytecode(sandbox, tmp_path / "layer")
        assert sandbox.exec("ls /testbed/__pycache__/answer.*").status == 0
        with site.read_only_root(tmp_path / "layer") as root:
            names = {path.name.partition(".")[0] for path in root.rglob("*") if path.is_file()}
    assert {"plugin0", "plugin39"} <= names
    assert "answer" not in names


def test_pytest_is_looked_for_beside_the_programs_on_the_path(tmp_path):
    (tmp_path / "opt/env/lib/python3.9/site-packages/_pytest").mkdir(parents=True)
    assert has_pytest(Stack(tmp_path, []), {"PATH": "/opt/env/bin:/usr/bin"})
    assert not has_pytest(Stack(tmp_path, []), {})
