"""What to start, what a command gave, and how this site runs sandboxes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Optional

from r2e_release.runtime.base.architecture import host_architecture
from r2e_release.runtime.model.downloads import Web
from r2e_release.runtime.model.fittings import Fittings

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

#: In which folders are listed. `usual` is the filesystem's, by the same detour as `reversed`.
Order = Literal["usual", "reversed"]
#: `ids` notices changes of owners and ids. `build` also notes which owners files should have, and a wish
#: for a low port. `ports` also grants that wish.
Watch = Literal["", "ids", "build", "ports"]


@dataclass(frozen=True)
class Mount:
    """A file or folder of the host. Its mount point is made where missing, and is in no saved layer."""

    source: Path
    target: str
    writable: bool = False
    lock: Optional[Path] = None  # held while the sandbox runs, so that a cache keeps `source`


@dataclass(frozen=True)
class Relay:
    """Connections to `127.0.0.1:<port>` in the sandbox reach `host:host_port`, as the host sees it."""

    port: int
    host: str
    host_port: int
    is_named: bool = True  # the sandbox's /etc/hosts may get a line for it


@dataclass(frozen=True)
class Access:
    """What a sandbox can reach outside, with the variables and files that its programs need for it."""

    network: Literal["none", "host"] = "none"
    relays: tuple[Relay, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)  # set over the spec's own
    defaults: Mapping[str, str] = field(default_factory=dict)  # set under them
    web: Optional[Web] = None  # what it can download though it has no network


OFFLINE, HOST = Access(), Access("host")


@dataclass(frozen=True)
class SandboxSpec:
    """What `Site.start` takes for a RUN step, a hook, an arm of validation and a Harbor trial alike."""

    # The root and its limits.
    image: Path  # a SIF, or a root filesystem folder
    in_place: bool = False  # write into the folder `image` itself, as an image build does
    layers: tuple[Path, ...] = ()  # the lowest first; each a file, a folder, or `<pack>/<its folder>`
    architecture: str = field(default_factory=host_architecture)  # a foreign one runs under qemu-user
    cpus: Optional[float] = None
    memory_mb: Optional[int] = None
    users: bool = False  # Docker's, where the site has them; or else stand-ins for su and sudo
    fittings: Fittings = field(default_factory=Fittings)
    now: int = 0  # the time from which the ages of `fittings` count
    # What it is bound to.
    env: Mapping[str, str] = field(default_factory=dict)  # all of it, but for defaults of PATH and HOME
    workdir: str = "/"
    user: Optional[str] = None  # as in a Dockerfile's USER
    mounts: tuple[Mount, ...] = ()
    access: Access = OFFLINE
    order: Optional[Order] = None  # has effect only where `Site.reorders`
    watch: Watch = ""  # has effect from Linux 5.8 on, and not beside an `order`

    @property
    def variables(self) -> dict[str, str]:
        return {**self.access.defaults, **self.env, **self.access.env}


@dataclass(frozen=True)
class ExecResult:
    status: int  # 128 + N after signal N
    stdout: bytes  # past the limit: its start and its end, with a note between them
    stderr: bytes
    timed_out: bool = False


@dataclass(frozen=True)
class Profile:
    """The conditions under which trials ran. It ships in releases, so it names no path, user or host."""

    architecture: str
    emulated: bool
    program: str  # apptainer or singularity
    version: str
    privilege: str  # user-namespace, setuid or root
    mode: str  # how the root filesystem is put together
    network: str = "none"  # or `no-sockets`, where a site has no network namespaces
    mounts: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()  # which of cpus and memory are enforced
    #: `shared`: Apptainer made one container, and each sandbox had namespaces of its own inside it.
    container: Literal["own", "shared"] = "own"
