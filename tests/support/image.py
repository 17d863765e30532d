"""Builds the image with buildah and no registry, on a Debian base that is made once. Needs root."""

import functools
import hashlib
import json
import platform
import re
import sys
import tomllib
from pathlib import Path

from tests.support.cache import cached, run

ROOT = Path(__file__).parents[2]
_run = functools.partial(run, seconds=400)


def _digest(inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]


def _base_folder() -> Path:
    """Return the root of a small Debian of this machine's release, with Python and pip."""
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    own = re.findall(r"^(Acquire::(?:Check-|https?::).*);$", _run("apt-config", "dump"), re.MULTILINE)
    options = [f"--aptopt={option}" for option in own]  # This machine's proxy, for example.
    options += ["--dpkgopt=path-exclude=/usr/share/" + x for x in ("doc/*", "locale/*", "man/*")]
    options += ["--dpkgopt=force-unsafe-io", "--variant=essential", "--include=python3-pip,libstdc++6"]
    return cached(f"image/base-{suite}-{_digest(options)}", lambda folder: _run("mmdebstrap", *options, suite, folder))


def _wheels(python: str) -> Path:
    """The caller's pip fetches what the build needs, so the build itself needs no network."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = settings["project"]["optional-dependencies"]
    wanted = settings["build-system"]["requires"] + settings["project"]["dependencies"]
    wanted += [package for name, packages in extras.items() if name != "dev" for package in packages]
    key = _digest([wanted, (ROOT / "constraints.txt").read_text()])
    options = ["--only-binary=:all:", f"--python-version={python}", f"--constraint={ROOT}/constraints.txt"]
    download = [sys.executable, "-m", "pip", "download", *options, *wanted]
    return cached(f"image/wheels-{python}-{key}", lambda folder: _run(*download, "--dest", folder))


def downloads() -> tuple[Path, Path]:
    """Return the base and the wheels. Only a machine's first call needs a network."""
    base = _base_folder()
    return base, _wheels(_run("chroot", base, "/usr/bin/python3", "-V").split()[1])


class Image:
    """Builds `localhost/sharedpq` in storage of its own. `root` has its files, and `config` its OCI settings."""

    name = "localhost/sharedpq"

    def __init__(self, folder: Path) -> None:
        self._storage = [f"--root={folder}/storage", f"--runroot={folder}/run", "--storage-driver=vfs"]
        base, wheels = downloads()
        container = self.buildah("from", "scratch")
        self.buildah("add", container, base, "/")
        self.buildah("commit", "--rm", container, "localhost/base")
        arguments = [f"--build-arg={x}" for x in ("BASE=localhost/base", "PIP_FIND_LINKS=/mnt", "PIP_NO_INDEX=1")]
        options = ["--isolation=chroot", "--pull-never", f"--volume={wheels}:/mnt:ro", f"--tag={self.name}"]
        self.buildah("bud", *options, *arguments, "--file", ROOT / "deploy/Dockerfile", ROOT)
        self.config = json.loads(self.buildah("inspect", "--type=image", self.name))["OCIv1"]["config"]
        self.root = Path(self.buildah("mount", self.buildah("from", "--pull-never", self.name)))

    def buildah(self, *arguments: object) -> str:
        return _run("buildah", *self._storage, *arguments)


if __name__ == "__main__":
    downloads()
