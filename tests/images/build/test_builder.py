"""Real builds on busybox: the step cache, reproducibility, stock Apptainer, and whose fault a failure is."""

import dataclasses
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from devkit.damage import flip, truncate
from devkit.dockerfiles import build, build_as, plan, read_image, task_with
from devkit.users import as_mapped_user, as_second_user
from r2e_release.images.bases.base_store import fetch_base, resolve_base
from r2e_release.images.build.builder import build_image
from r2e_release.images.build.yard import yard_of
from r2e_release.runtime.base.architecture import ARCHITECTURES, host_architecture
from r2e_release.runtime.base.errors import InfrastructureError, InputError, TaskError
from r2e_release.runtime.base.files import sha256_file
from r2e_release.runtime.host.programs import find_apptainer
from r2e_release.runtime.host.sif import FILESYSTEM_OFFSET

pytestmark = pytest.mark.system

RANDOM = "cat /proc/sys/kernel/random/uuid"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def built(busybox, store, site):
    """Builds on busybox, and gives the result with the content of each file."""

    def run(text, context=None, options=busybox):
        result = build(task_with(f"FROM busybox\n{text}", context), options, store, site)
        return result, {path: it[1] for path, it in read_image(store / result.image.file).items()}

    return run


@pytest.fixture
def counter(serve):
    """A command that leaves a mark each time it really runs, and the marks."""
    marks = []
    url = serve(lambda request: marks.append(request.path) or (200, {}, b""))
    return f"wget -q -O /dev/null {url}", marks


def test_a_common_beginning_runs_once_even_in_parallel(built, counter, store):
    mark, marks = counter
    start = f"RUN {mark} && rm /bin/wc && {RANDOM} > /id && echo said\n"
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda name: built(f"{start}COPY a /a", {"a": name}), "123"))
    assert len(marks) == 1
    assert len({files["id"] for _, files in results}) == 1
    assert all("bin/wc" not in files and "\nsaid\n" in result.log for result, files in results)
    assert sorted(path.suffix for path in (store / "steps").iterdir()) == [".layer", ".sha256"]


def test_a_step_is_never_replayed_on_another_result_of_the_step_before(built, store):
    first = f"RUN {RANDOM} > /id\n"
    built(first)
    (first_step,) = (store / "steps").glob("*.layer")
    before = built(first + "RUN cp /id /copy")[1]
    first_step.unlink()
    after = built(first + "RUN cp /id /copy")[1]
    assert after["id"] == after["copy"] != before["id"]


def test_a_cache_mount_holds_what_a_replayed_step_put_there(built):
    start = "RUN --mount=type=cache,target=/c echo kept > /c/x\nRUN --mount=type=cache,target=/c cp /c/x "
    assert built(start + "/one")[1]["one"] == built(start + "/two")[1]["two"] == "kept\n"


@pytest.mark.parametrize("folder", ["steps", "blobs"])
@pytest.mark.parametrize("damage", [flip, truncate])
def test_a_damaged_cache_is_no_verdict_and_heals(built, store, folder, damage):
    built("RUN seq 9999 > /a")
    (path,) = (it for it in (store / folder).iterdir() if it.suffix != ".sha256")
    damage(path)
    damaged = path.read_bytes()
    assert built("RUN seq 9999 > /a")[1]["a"].split() == [str(number) for number in range(1, 10_000)]
    assert path.read_bytes() != damaged


def test_a_moved_store_gives_the_same_image(busybox, store, site, tmp_path):
    files = task_with(f"FROM busybox\nRUN {RANDOM} > /id")
    pins = {"busybox": resolve_base("busybox", host_architecture(), busybox)}
    yard_of(site).clear()  # an earlier test has unpacked that base
    with pytest.raises(InputError, match="not been fetched"):
        build_image(plan(files), files, pins, store, site)
    fetch_base(pins["busybox"], busybox, store)
    first = build_image(plan(files), files, pins, store, site)
    moved = shutil.move(store, tmp_path / "moved é")
    assert build_image(plan(files), files, pins, moved, site) == first


def test_empty_caches_other_folders_umasks_and_users_give_the_same_bytes(busybox, shared_folder):
    text = """
        FROM busybox AS tools
        RUN mkdir -p /made/deep && echo x > /made/deep/x && ln /made/deep/x /made/y
        RUN touch /shut && chmod 0 /shut
        FROM scratch
        COPY --from=tools / /
        WORKDIR /app/new
        COPY . .
        RUN echo done > done
    """
    tasks = {"a": task_with(text, {"z": "z", "src/é.py": "pass"})}
    digests = set()
    for name, user, umask in (("one", as_second_user(), 0o077), ("two words", as_mapped_user(), 0o002)):
        image = build_as(user, tasks, busybox, shared_folder / name, umask)["a"].image
        assert image.file == f"{image.sha256[:16]}--build_{image.build_key[:16]}.sif"
        digests |= {image.sha256, sha256_file(shared_folder / name / "store" / image.file)}
    assert len(digests) == 1


def test_equal_files_from_other_steps_give_the_same_bytes(built):
    one, two = built("COPY a /a", {"a": "1\n"})[0].image, built("RUN echo 1 > /a")[0].image
    assert one.sha256 == two.sha256 and one.build_key != two.build_key


@pytest.mark.parametrize(("compression", "code"), [("zstd", 6), ("gzip", 1)])
def test_stock_apptainer_gives_the_images_environment(built, busybox, store, compression, code):
    text = 'ENV A="it\'s \\$(id) `id`" B=image C=image PATH=/opt:$PATH\nENTRYPOINT ["echo"]\nCMD ["a  b"]'
    result, _ = built(text, options=dataclasses.replace(busybox, compression=compression))
    sif = store / result.image.file

    def stock(verb, *arguments):
        command = [find_apptainer(), "-q", verb, "--userns", "--env", "C=caller", sif, *arguments]
        return subprocess.check_output(command, text=True, env={**os.environ, "B": "host"})

    env = dict(line.partition("=")[::2] for line in stock("exec", "env").splitlines())
    assert {name: env[name] for name in result.image.env} == {**result.image.env, "C": "caller"}
    assert env["A"] == "it's $(id) `id`"
    assert stock("run") == "a  b\n"
    assert sif.read_bytes()[FILESYSTEM_OFFSET + 20] == code


def test_a_failed_run_is_a_verdict_with_its_line_and_log_and_runs_once(built, counter):
    mark, marks = counter
    for ending in ("ENV A=1", "ENV A=2"):
        with pytest.raises(TaskError) as caught:
            built(f"RUN echo earlier\nRUN {mark}; echo 'No space left on device'; echo why; exit 7\n{ending}")
        assert caught.value.reason == "image-build-failed"
        assert caught.value.detail == "environment/Dockerfile:3: RUN exited with status 7: why"
        assert "earlier" in caught.value.log
    assert len(marks) == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("USER ghost\nRUN true", "ghost"),
        ('RUN ["/no/such/program"]', "status 127"),
        ("COPY --from=busybox /nothing /", "/nothing does not exist"),
        ("WORKDIR /bin/busybox/x", "/bin/busybox is not a folder"),
        ("COPY a Dockerfile /file", "must end with /"),
        ("RUN --mount=type=cache,target=/bin/busybox true", "/bin/busybox"),
        ("RUN --mount=source=a,target=/bin true", "/bin"),
        ("RUN mkdir /x && ln -s loop /x/loop && rm -r /tmp && ln -s /x/loop /tmp", "loop"),
        ("COPY a /proc\nRUN true", "cannot mount a folder at /proc"),
        ("ADD @SERVER@/gone /", "answered 404"),
        (f"ADD --checksum=sha256:{'0' * 64} @SERVER@/there /", "has the checksum"),
    ],
)
def test_what_docker_would_fail_at_is_the_tasks_fault(built, serve, text, words):
    server = serve(lambda request: (200 if request.path == "/there" else 404, {}, b""))
    with pytest.raises(TaskError) as caught:
        built(text.replace("@SERVER@", server), {"a": "a"})
    assert caught.value.reason == "image-build-failed" and words in caught.value.detail


def test_a_run_that_hangs_is_stopped(busybox, store, site):
    files = task_with("FROM busybox\nRUN sleep 1000")
    pins = {"busybox": resolve_base("busybox", host_architecture(), busybox)}
    fetch_base(pins["busybox"], busybox, store)
    with pytest.raises(TaskError, match=r"did not finish in 0\.2 s"):
        build_image(dataclasses.replace(plan(files), timeout_sec=0.2), files, pins, store, site)


@pytest.mark.parametrize("instruction", ["RUN wget", "ADD"])
def test_an_unreachable_host_is_a_verdict_only_while_the_network_works(
    built, serve, monkeypatch, instruction
):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{unused.getsockname()[1]}"
        text = f"{instruction} {dead}/a" + (" /" if instruction == "ADD" else "")
        monkeypatch.setenv("PIP_INDEX_URL", dead)
        with pytest.raises(InfrastructureError, match="cannot reach"):
            built(text)
        monkeypatch.setenv("PIP_INDEX_URL", serve(lambda _: (200, {}, b"")))
        with pytest.raises(TaskError, match="refused"):
            built(text)


def test_a_busy_server_is_no_verdict(built, serve):
    with pytest.raises(InfrastructureError, match="503"):
        built(f"RUN wget {serve(lambda _: (503, {}, b''))}/a")


@pytest.mark.parametrize("full", ["scratch", "store"])
def test_a_full_disk_is_no_verdict(busybox, tmp_path, full, capfd):
    (tmp_path / full).mkdir()
    size = {"scratch": "100m", "store": "3m"}[full]
    script = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    user = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / full]
    command = "cat /dev/zero > /big" if full == "scratch" else "cp /bin/busybox /a && cat /a /a > /b"
    with pytest.raises(subprocess.CalledProcessError):
        build_as(user, {"a": task_with(f"FROM busybox\nRUN {command}")}, busybox, tmp_path)
    assert "InfrastructureError: " in capfd.readouterr().err and not (tmp_path / "a.result").exists()


def test_a_tar_of_another_architecture_is_named(built, busybox):
    other = next(name for name in ARCHITECTURES if name != host_architecture())
    with pytest.raises(InputError, match=f"is for {host_architecture()}, not {other}"):
        built("", options=dataclasses.replace(busybox, architectures=(other,)))


def test_the_hosts_proxy_is_used_and_leaves_no_trace(built, serve, monkeypatch, store, site):
    asked = []
    proxy = serve(lambda request: asked.append(request.path) or (200, {}, b"by proxy"))
    target = serve(lambda _: (200, {}, b"direct"))
    monkeypatch.setenv("http_proxy", proxy.replace("//", "//me:hunter2-secret@"))
    monkeypatch.setenv("PIP_INDEX_URL", "http://index.site.invalid/simple")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)

    result, files = built(f"RUN wget -q -O /got {target}/x && env && cat /proc/mounts /proc/self/mountinfo")
    assert (files["got"], asked) == ("by proxy", [f"{target}/x"])
    assert "PIP_INDEX_URL=http://<site address>" in result.log
    for secret in ("hunter2", "site.invalid", proxy[7:], str(site.scratch), str(store), sys.prefix):
        assert secret not in result.log + str(result.image)
    assert not result.warnings
    assert list(result.image.env) == ["PATH"] and not [path for path in files if "r2e-host" in path]

    with pytest.raises(TaskError, match=r"wrote a credential .* to /leak") as caught:
        built("RUN env > /leak")
    assert "hunter2" not in caught.value.log


def test_a_step_that_writes_the_sites_address_is_named_also_when_replayed(built, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "http://index.site.invalid/simple")
    text = "RUN --mount=type=cache,target=/c env > /kept && env > /c/gone && echo other > /other"
    warning = "environment/Dockerfile:2: wrote the address of this site's proxy or package index to '/kept'"
    for result, _ in (built(text), built(text)):
        assert result.warnings == (warning,) and f"warning: {warning}" in result.log
