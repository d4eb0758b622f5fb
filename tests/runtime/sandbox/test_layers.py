import os
import stat

import pytest

from devkit.damage import flip
from devkit.images import busybox_root, pack_sif
from r2e_release.runtime.base import integrity
from r2e_release.runtime.base.errors import InfrastructureError
from r2e_release.runtime.base.files import remove, write_json
from r2e_release.runtime.host import squash
from r2e_release.runtime.layers.changes import Snapshot, compare, take_snapshot
from r2e_release.runtime.layers.layer import Contents, save
from r2e_release.runtime.model.sandbox_spec import Mount, SandboxSpec
from r2e_release.runtime.sandbox.keeper.borrowed_mounts import MOST_IDLE
from r2e_release.runtime.sandbox.root import unpacked_trees
from r2e_release.runtime.sandbox.site import Site

pytestmark = pytest.mark.system

MODES = ("fuse-overlay", "unpacked-overlay", "fuse-overlayfs", "copy")
CHANGES = """set -e; cd /data
    rm -r gone emptied folder-to-file folder-to-link file-to-folder link-to-folder link-to-file merged/old
    mkdir emptied file-to-folder link-to-folder
    touch emptied/new merged/new folder-to-file file-to-folder/old link-to-folder/new link-to-file
    ln -s merged folder-to-link; mv moved renamed; chmod 700 private
    touch -r same /tmp/time; echo new >same; touch -r /tmp/time same
    echo locked >locked; chmod 400 locked; touch "$(printf 'odd\\377\\nname')"
    sleep 900 >/dev/null 2>&1 &
"""
LISTING = "cd /data; find . | sort; find . -exec stat -c '%A %N' {} + | sort; cat same locked"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    root = tmp_path_factory.mktemp("image") / "root"
    busybox_root(root)
    for name in ("gone", "emptied", "merged", "moved", "private", "folder-to-file", "folder-to-link"):
        (root / "data" / name / "old").mkdir(parents=True)
        (root / "data" / name / "old/file").touch()
    for name in ("file-to-folder", "same"):
        (root / "data" / name).write_text("old\n")
    for name in ("link-to-folder", "link-to-file"):
        (root / "data" / name).symlink_to("private")
    pack_sif(root, root.with_suffix(".sif"))
    return root.with_suffix(".sif")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    opened = {mode: Site.open(scratch, mode) for mode in MODES}
    yield opened
    for site in opened.values():
        site.close()


@pytest.mark.parametrize("mode", MODES)
def test_a_layer_of_any_mode_gives_the_same_files_in_every_mode(sites, image, tmp_path, mode):
    with sites[mode].start(SandboxSpec(image, mounts=(Mount(tmp_path, "/mirrors/inner"),))) as sandbox:
        assert sandbox.exec(CHANGES).stderr == b""
        expected = sandbox.exec(LISTING)
        sandbox.save_layer(tmp_path / "layer")
    assert expected.stdout.endswith(b"new\nlocked\n")
    for site in sites.values():
        with site.start(SandboxSpec(image, layers=(tmp_path / "layer",))) as sandbox:
            assert sandbox.exec(LISTING) == expected
            assert sandbox.exec("test -e /mirrors").status == 1
            assert sandbox.exec("echo spoiled >/data/same; rm -r /data/renamed").status == 0


@pytest.mark.parametrize("mode", MODES)
def test_layers_stack_and_each_holds_only_its_own_change(sites, image, tmp_path, output, mode):
    layers = ()
    commands = ("rm -r /data/gone /data/merged; touch /a /b", "rm /a; touch /c", "mkdir /data/merged /a.d")
    for number, command in enumerate(commands):
        with sites[mode].start(SandboxSpec(image, layers=layers)) as sandbox:
            output(sandbox, command)
            sandbox.save_layer(tmp_path / str(number))
        layers += (tmp_path / str(number),)
    with sites[mode].start(SandboxSpec(image, layers=layers)) as sandbox:
        assert output(sandbox, "echo /? /data/g* /data/merged/*") == "/b /c /data/g* /data/merged/*"
    with sites[mode].read_only_root(layers[1]) as root:
        assert [path.name for path in root.rglob("*") if path.is_file()] == ["c"]


def test_a_hundred_layers_stack(sites, image, tmp_path, output):
    for number in range(100):
        (tmp_path / f"{number}/files").mkdir(parents=True)
        (tmp_path / f"{number}/files/n{number}").touch()
        write_json(tmp_path / f"{number}/layer.json", Contents(removed=(f"n{number - 2}",)))
    layers = tuple(tmp_path / str(number) for number in range(100))
    with sites["fuse-overlay"].start(SandboxSpec(image, layers=layers)) as sandbox:
        assert output(sandbox, "echo /n*") == "/n98 /n99"


@pytest.mark.parametrize("mode", MODES)
def test_a_live_sandbox_reports_its_change_with_no_program_of_its_own(sites, image, tmp_path, output, mode):
    with sites[mode].start(SandboxSpec(image)) as sandbox:
        output(sandbox, "cd /data; mkdir mine; touch early dropped mine/file; ln -s /data /home")
        assert sandbox.mark("/home/same") == ["data/same"]
        output(
            sandbox, "cd /data; echo new >same; touch late; rm -r dropped gone; mv mine away; mv away mine"
        )
        output(sandbox, "cd /data; rm -r private; ln -s same private")
        output(sandbox, "rm -r /bin")
        change = sandbox.changes()
        sandbox.save_change(change, tmp_path / "layer", {})
        sandbox.check()
    files = {path for path, (kind, _) in change.written.items() if stat.S_ISREG(kind)}
    assert files - {"data/mine/file"} == {"data/same", "data/late"}
    assert ("data/mine" in change.removed) == ("data/mine/file" in files)
    assert set(change.removed) - {"data/mine"} == {"bin", "data/dropped", "data/gone", "data/private"}
    assert change.added == ("data/late",)
    with sites[mode].start(SandboxSpec(image, layers=(tmp_path / "layer",))) as sandbox:
        found = [sandbox.read_file(path) for path in ("/data/same", "/data/early", "/bin/busybox")]
    assert found == [b"new\n", None, None]


def test_a_folder_that_becomes_a_link_while_it_is_saved_leads_nowhere(tmp_path):
    for name in ("root", "host"):
        (tmp_path / name / "folder").mkdir(parents=True)
        (tmp_path / name / "folder/file").write_text(name)
    change = compare(Snapshot(), take_snapshot(tmp_path / "root"))
    remove(tmp_path / "root/folder")
    (tmp_path / "root/folder").symlink_to(tmp_path / "host/folder")
    save(tmp_path / "root", change, tmp_path / "layer")
    squash.unpack(tmp_path / "layer", tmp_path / "unpacked")
    assert not list((tmp_path / "unpacked/files/folder").iterdir())


@pytest.mark.parametrize("mode", ["fuse-overlay", "unpacked-overlay"])
def test_a_layer_that_is_made_again_is_read_again(sites, image, tmp_path, output, mode):
    for word in ("first", "second"):
        with sites[mode].start(SandboxSpec(image)) as sandbox:
            output(sandbox, f"echo {word} >/word")
            sandbox.save_layer(tmp_path / "layer")
        with sites[mode].read_only_root(tmp_path / "layer") as root:
            assert (root / "word").read_text() == f"{word}\n"


def copies(folder, count):
    (folder / "content/inside").mkdir(parents=True)
    squash.pack(folder / "content", folder / "packed")
    for number in range(count):
        os.link(folder / "packed", folder / str(number))
        yield folder / str(number)


def test_an_image_is_mounted_once_and_idle_mounts_are_bounded(tmp_path, busybox, descendants, eventually):
    def servers(file):
        lines = [line for line in descendants(os.getpid()).values() if f"{tmp_path}/r2e-release-" in line]
        return [line for line in lines if "squashfuse" in line and line.split()[-2].startswith(str(file))]

    with (
        Site.open(tmp_path) as site,
        site.start(SandboxSpec(busybox)) as first,
        site.start(SandboxSpec(busybox)),
    ):
        for file in copies(tmp_path, MOST_IDLE + 4):
            with site.read_only_root(file) as root:
                assert (root / "inside").is_dir()
        eventually(lambda: len(servers(tmp_path)) == MOST_IDLE)
        assert len(servers(busybox)) == 1
        assert first.exec("ls /bin").status == 0


def test_a_file_that_cannot_be_mounted_leaves_those_before_it_idle(tmp_path, descendants, eventually):
    def servers():
        return [it for it in descendants(os.getpid()).values() if "squashfuse" in it and f"{files}/" in it]

    files, broken = tmp_path / "files", tmp_path / "broken"
    broken.write_text("no squashfs")
    with Site.open(tmp_path, "fuse-overlay") as site:
        with (
            pytest.raises(InfrastructureError, match="not a whole"),
            site.trees(*copies(files, MOST_IDLE + 4), broken),
        ):
            pass
        eventually(lambda: len(servers()) == MOST_IDLE)


def test_unpacked_trees_are_shared_and_only_idle_ones_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacked_trees, "MOST_TREES", 2)
    (tmp_path / "run").mkdir()
    used, *others = copies(tmp_path, 6)
    with unpacked_trees.unpacked(tmp_path, used) as tree:
        (tree / "mark").touch()
        for file in others:
            with unpacked_trees.unpacked(tmp_path, file):
                pass
        assert len(list(tmp_path.glob("unpacked/*/root"))) <= 4
        with unpacked_trees.unpacked(tmp_path, used) as again:
            assert (again / "mark").exists()
    unpacked_trees.evict(tmp_path, 0)
    assert not list(tmp_path.glob("*/*.used")) + list(tmp_path.glob("unpacked/*"))


@pytest.mark.parametrize("damage", [flip, os.unlink])
def test_the_next_process_unpacks_a_damaged_tree_again(tmp_path, damage):
    (tmp_path / "run").mkdir()
    (tmp_path / "files").mkdir()
    (tmp_path / "files/data").write_text("sound")
    squash.pack(tmp_path / "files", tmp_path / "layer")

    def in_a_new_process():
        integrity._passed.clear()
        with unpacked_trees.unpacked(tmp_path, tmp_path / "layer") as tree:
            assert (tree / "data").read_text() == "sound"
            return tree

    first = in_a_new_process()
    assert in_a_new_process() == first
    damage(first / "data")
    assert first != in_a_new_process() == in_a_new_process()
