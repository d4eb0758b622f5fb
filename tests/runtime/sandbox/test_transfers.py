import io
import os
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from r2e_release.runtime.base.files import sha256_file
from r2e_release.runtime.model.taskfiles import TaskFile
from r2e_release.runtime.sandbox.traffic.transfer import extract_outside


@pytest.mark.system
def test_a_folder_goes_in_and_comes_back(sandbox, tmp_path, output):
    source, odd = tmp_path / "source", os.fsdecode(b"-n $(x)\n\xff" + "é".encode() * 100)
    (source / "empty").mkdir(parents=True)
    (source / odd).write_bytes(bytes(range(256)))
    (source / "large").write_bytes(os.urandom(1 << 20) * 80)
    (source / "large").chmod(0o755)
    (source / "link").symlink_to("large")
    sandbox.upload(source, "/new/folder")
    assert (
        output(sandbox, "cd /new/folder; stat -c '%a %F' large link") == "755 regular file\n777 symbolic link"
    )
    sandbox.download("/new/folder", tmp_path / "back")
    assert sorted(os.listdir(tmp_path / "back")) == sorted(os.listdir(source))
    assert all(sha256_file(tmp_path / "back" / name) == sha256_file(source / name) for name in (odd, "link"))


@pytest.mark.system
def test_single_files(sandbox, tmp_path):
    (tmp_path / "file").write_bytes(b"\0\r\n")
    for target, place in (
        ("/a/b/renamed",) * 2,
        ("/tmp", "/tmp/file"),
        ("/c/", "/c/file"),
        ("/etc/hosts",) * 2,
    ):
        sandbox.upload(tmp_path / "file", target)
        assert sandbox.read_file(place) == b"\0\r\n"
    sandbox.download("/tmp/file", tmp_path / "new/copy")
    assert (tmp_path / "new/copy").read_bytes() == b"\0\r\n"
    assert sandbox.read_file("/bin/bash", 4) == b"\x7fELF"


@pytest.mark.system
def test_what_is_no_file_reads_as_missing(sandbox, tmp_path, output):
    output(sandbox, "mkfifo /pipe; ln -s /loop /loop; ln -s /dev/zero /endless")
    for path in ("/absent", "/etc/passwd/under", "/pipe", "/loop", "/endless"):
        assert sandbox.read_file(path) is None
        with pytest.raises(FileNotFoundError):
            sandbox.download(path, tmp_path / "target")
    assert sandbox.read_file("/etc") is None
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError):
        sandbox.upload(tmp_path / "absent", "/tmp")


@pytest.mark.system
def test_no_link_leads_to_the_host(sandbox, tmp_path, output):
    secret = tmp_path / "secret"
    secret.write_text("of the host")
    links = f"ln -s {secret} a; ln -s ../../..{secret} b; ln -s /proc/1/root{secret} c; ln -s /etc/hostname d"
    output(sandbox, f"mkdir /logs; cd /logs; {links}; ln -s . e; ln -s e/../secret f")
    sandbox.download("/logs", tmp_path / "logs")
    assert sorted(os.listdir(tmp_path / "logs")) == ["d", "e"]
    assert (tmp_path / "logs/d").read_text() == "sandbox\n"
    assert [sandbox.read_file(f"/logs/{name}") for name in "abc"] == [None] * 3
    sandbox.put({name: TaskFile(b"put") for name in "abc"}, "/logs")
    assert (sandbox.read_file("/logs/a"), secret.read_text()) == (b"put", "of the host")


@pytest.mark.system
def test_putting_replaces_what_was_planted(sandbox, output):
    output(sandbox, "mkdir -p /tests/a/inner; cd /tests; mkfifo b; ln -s /dev/null c; chmod 0 .")
    sandbox.put(
        {**{name: TaskFile(name.encode()) for name in "abc"}, "d": TaskFile(b"", 0o777, "folder")}, "/tests"
    )
    assert output(sandbox, "cd /tests; cat a b c; stat -c %a d") == "abc777"


PATHS = st.lists(st.sampled_from(["a", "b", "..", ".", "", "kept"]), min_size=1, max_size=3).map("/".join)
KINDS = st.sampled_from(
    [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE]
)


@given(st.lists(st.tuples(PATHS, KINDS, PATHS), max_size=12))
def test_no_archive_writes_or_points_outside_its_target(tmp_path_factory, members):
    folder = tmp_path_factory.mktemp("download").resolve()
    (folder / "kept").write_text("kept")
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, kind, link in [(".", tarfile.DIRTYPE, ""), *members]:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, link or "."
            archive.addfile(member)
    stream.seek(0)
    extract_outside(stream, folder / "target")
    assert sorted(os.listdir(folder)) == ["kept", "target"]
    assert (folder / "kept").read_text() == "kept"
    for parent, folders, files in os.walk(folder / "target"):
        for name in folders + files:
            assert f"{os.path.realpath(os.path.join(parent, name))}/".startswith(f"{folder}/target/")
