"""Runs the commands of docs/quick-start.md, and writes their output into the page: `python -m docs.quick_start`.

Each `console` block holds one command and its output. The commands download a small model.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/quick-start.md"
PICTURE = ROOT / "docs/report.png"
PICTURE_SIZE = "980,1560"

_BLOCK = re.compile(r"^```console\n\$ (?P<command>trainguard .*)\n(?s:.*?)^```$", re.MULTILINE)
_TIME = re.compile(r"\d{4}-\d\d-\d\d[_ T]\d\d[-:]\d\d([-:]\d\d)?")
# A line of trainguard's logger, with the indented lines of its finding.
_LOGGED = re.compile(r"^trainguard\b.*\n(?:  .*\n)*", re.MULTILINE)


def commands(page: str) -> list[str]:
    return [block["command"] for block in _BLOCK.finditer(page)]


def with_real_output(page: str, folder: Path) -> str:
    """The page with what its commands print when they are run in order, in an empty folder."""
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    return _BLOCK.sub(lambda block: f"```console\n$ {block['command']}\n{_output(block['command'], folder)}```", page)


def without_times(page: str) -> str:
    return _TIME.sub("TIME", page)


def _output(command: str, folder: Path) -> str:
    words = shlex.split(command)
    # The output must not depend on this machine's GPUs or terminal.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "80", "NO_COLOR": "1", "TQDM_DISABLE": "1"}
    environment.pop("TRAINGUARD_REPORT_DIR", None)
    done = subprocess.run(
        [sys.executable, "-m", *words], cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )
    if done.returncode not in ((0, 1) if words[1] == "check" else (0,)):
        raise RuntimeError(f"`{command}` exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    printed = "".join(_LOGGED.findall(done.stderr)) if words[1] == "run" else done.stdout
    return printed.replace(f"{folder.resolve()}{os.sep}", "")


def take_picture(browser: str, folder: Path) -> None:
    """A screenshot of the top of the run's HTML report."""
    (report,) = folder.glob(".trainguard/*/report.html")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", "hide-scrollbars", f"user-data-dir={folder / 'profile'}"]
    flags += [f"window-size={PICTURE_SIZE}", f"screenshot={PICTURE}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")  # Chromium does not start as root without it.
    command = [browser, *(f"--{flag}" for flag in flags), report.as_uri()]
    subprocess.run(command, capture_output=True, timeout=120, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", action="store_true", help=f"also write {PICTURE.name}, with Chromium")
    browser = None
    if parser.parse_args().picture and not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        parser.error("--picture needs chromium on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        PAGE.write_text(with_real_output(PAGE.read_text(encoding="utf-8"), Path(folder)), encoding="utf-8")
        if browser:
            take_picture(browser, Path(folder))


if __name__ == "__main__":
    main()
