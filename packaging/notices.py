"""Collects the licences of the crates that are compiled into the packages, which ask to travel with them."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

UNSHIPPED = ["putlane-tests", "putlane-fake-gpu", "putlane-fuzz-targets"]
LICENCE_NAMES = ("LICENSE", "LICENCE", "COPYING", "NOTICE", "UNLICENSE")


def third_party_notices(root: Path, arch: str) -> bytes:
    def cargo(*words: str) -> bytes:
        return subprocess.run(
            ["cargo", *words, "--locked"], cwd=root, check=True, stdout=subprocess.PIPE
        ).stdout

    target = f"{arch}-unknown-linux-gnu"
    scope = ["--workspace", *(f"--exclude={name}" for name in UNSHIPPED), "--target", target]
    tree = cargo("tree", *scope, "--edges", "normal,no-proc-macro", "--prefix", "none").decode()
    shipped = {tuple(line.split()[:2]) for line in tree.splitlines()}
    crates = json.loads(cargo("metadata", "--format-version", "1", "--filter-platform", target))["packages"]
    sections = []
    for crate in crates:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in shipped:
            files = sorted(Path(crate["manifest_path"]).parent.iterdir())
            texts = [path for path in files if path.is_file() and path.name.upper().startswith(LICENCE_NAMES)]
            # A few crates are published without the text, which the name of their licence then stands for.
            title = f"===== {crate['name']} {crate['version']}: {crate['license']}"
            sections.append("\n".join([title, *crate["authors"], ""]).encode())
            sections.extend(path.read_bytes() for path in texts)
    return b"\n".join(sections)
