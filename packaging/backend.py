"""Packs the installed tree as a wheel, for pip, and with `backend.py TREE FOLDER` as a tarball too.

The wheel keeps the tree inside its package, the one place that every way of installing leaves whole.
"""

from __future__ import annotations

import argparse
import base64
import hashlib
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from notices import third_party_notices

ROOT = Path(__file__).resolve().parent.parent
VERSION = re.findall(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[0]
NAME = f"putlane-{VERSION}"
LICENCES = sorted(ROOT.glob("LICENSE-*"))
METADATA = f"""Metadata-Version: 2.1
Name: putlane
Version: {VERSION}
Summary: Faster NCCL jobs between containers and over plain Ethernet
Requires-Python: >=3.8
License: MIT OR Apache-2.0
Description-Content-Type: text/markdown

{(ROOT / "README.md").read_text(encoding="utf-8")}""".encode()


class Target(NamedTuple):
    arch: str = platform.machine()
    # What the names of its strip and objdump start with.
    binutils: str = ""
    # The glibc that it was built against. Without one, the tag names the newest that any binary needs.
    glibc: str | None = None


def files(tree: Path) -> list[Path]:
    return sorted(path for path in tree.rglob("*") if path.is_file())


def binaries(tree: Path) -> list[Path]:
    return [
        path for path in files(tree) if not path.is_symlink() and path.read_bytes().startswith(b"\x7fELF")
    ]


@contextmanager
def stripped(tree: Path, target: Target) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / NAME
        shutil.copytree(tree, copy, symlinks=True)
        strip = f"{target.binutils}strip"
        subprocess.run([strip, "--strip-debug", *binaries(copy), *copy.glob("lib/*.a")], check=True)
        notices = copy / "share/doc/putlane/LICENSE-THIRD-PARTY"
        notices.parent.mkdir(parents=True)
        notices.write_bytes(third_party_notices(ROOT, target.arch))
        yield copy


def platform_tag(tree: Path, target: Target) -> str:
    if target.glibc:
        return f"manylinux_{target.glibc.replace('.', '_')}_{target.arch}"
    needs = subprocess.run(
        [f"{target.binutils}objdump", "-p", *binaries(tree)], check=True, capture_output=True, text=True
    ).stdout
    glibc = max(int(minor) for minor in re.findall(r"^    0x.* GLIBC_2\.(\d+)", needs, re.MULTILINE))
    return f"manylinux_2_{glibc}_{target.arch}"


def write_wheel(tree: Path, folder: Path, target: Target) -> str:
    tag, info = f"py3-none-{platform_tag(tree, target)}", f"{NAME}.dist-info"
    # A wheel holds no links, so each becomes a copy.
    members = {
        f"putlane/{path.relative_to(tree)}": (path.read_bytes(), path.stat().st_mode) for path in files(tree)
    }
    for source in (ROOT / "packaging/putlane").glob("*.*"):
        members[f"putlane/{source.name}"] = (source.read_bytes(), 0o100644)
    wheel = f"Wheel-Version: 1.0\nGenerator: putlane\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    texts = {"METADATA": METADATA, "WHEEL": wheel, **{path.name: path.read_bytes() for path in LICENCES}}
    texts["entry_points.txt"] = b"[console_scripts]\nputlane = putlane:main\n"
    members.update({f"{info}/{name}": (text, 0o100644) for name, text in texts.items()})
    record = "".join(f"{name},sha256={digest(data)},{len(data)}\n" for name, (data, _) in members.items())
    members[f"{info}/RECORD"] = (f"{record}{info}/RECORD,,\n".encode(), 0o100644)
    with zipfile.ZipFile(folder / f"{NAME}-{tag}.whl", "w") as archive:
        for name, (data, mode) in members.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = mode << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return f"{NAME}-{tag}.whl"


def digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def unowned(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def write_tarball(tree: Path, folder: Path, target: Target) -> str:
    name = f"{NAME}-linux-{target.arch}.tar.gz"
    with tarfile.open(folder / name, "w:gz", compresslevel=6) as archive:
        archive.add(tree, NAME, filter=unowned)
        for path in [*LICENCES, ROOT / "README.md", ROOT / "docs"]:
            archive.add(path, f"{NAME}/share/doc/putlane/{path.name}", filter=unowned)
    return name


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    missing = [tool for tool in ("cargo", "cc", "make") if not shutil.which(tool)]
    if missing:
        sys.exit(
            f"building putlane from source needs {', '.join(missing)}; or install a wheel from `make dist`"
        )
    subprocess.run(["make", "tree"], cwd=ROOT, check=True)
    with stripped(ROOT / "build/tree", Target()) as tree:
        return write_wheel(tree, Path(wheel_directory), Target())


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    sources = subprocess.run(["git", "ls-files"], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    with (
        tarfile.open(Path(sdist_directory) / f"{NAME}.tar.gz", "w:gz") as archive,
        tempfile.NamedTemporaryFile() as info,
    ):
        Path(info.name).write_bytes(METADATA)
        archive.add(info.name, f"{NAME}/PKG-INFO", filter=unowned)
        for source in sources.splitlines():
            archive.add(ROOT / source, f"{NAME}/{source}", filter=unowned)
    return f"{NAME}.tar.gz"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("tree", type=Path)
    parser.add_argument("folder", type=Path)
    for name, default in Target()._asdict().items():
        parser.add_argument(f"--{name}", default=default)
    options = parser.parse_args()
    folder, target = options.folder, Target(options.arch, options.binutils, options.glibc)
    folder.mkdir(parents=True, exist_ok=True)
    with stripped(options.tree, target) as tree:
        for write in (write_tarball, write_wheel):
            print(folder / write(tree, folder, target))


if __name__ == "__main__":
    main()
