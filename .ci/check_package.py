"""Build the sdist, and the wheel from it; install the wheel in a clean environment, and train there.

`make package` runs this with the Python of `.venv`, which has hatchling and the installers.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
STEPS = 3


def main():
    # The commands must not find the checkout.
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory(prefix="narrowgauge-package-") as name:
        folder = Path(name).resolve()
        os.chdir(folder)
        sdist, wheel = build(folder)
        check_contents(sdist, wheel)
        environment = folder / "venv"
        venv.create(environment, symlinks=True)
        install(environment, wheel)
        check_without_the_extra(environment)
        install(environment, f"{wheel}[train]")
        check_origin(environment)
        check_training(environment)
    print(f"{wheel.name} installs and trains")


def build(folder):
    run(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", folder, cwd=CHECKOUT)
    [sdist] = folder.glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", sdist)
    [wheel] = folder.glob("*.whl")
    return sdist, wheel


def check_contents(sdist, wheel):
    package = {"narrowgauge/py.typed"} | files_of(CHECKOUT / "src", "narrowgauge")
    with zipfile.ZipFile(wheel) as archive:
        expect_files(wheel, {name for name in archive.namelist() if ".dist-info/" not in name}, package)
    expected = {".gitignore", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}
    expected |= (
        {f"src/{name}" for name in package} | files_of(CHECKOUT, "docs") | files_of(CHECKOUT, "examples")
    )
    with tarfile.open(sdist) as archive:
        expect_files(sdist, {name.partition("/")[2] for name in archive.getnames()}, expected)


def files_of(root, folder):
    files = [file.relative_to(root) for file in (root / folder).rglob("*") if file.is_file()]
    return {file.as_posix() for file in files if "__pycache__" not in file.parts}


def expect_files(archive, found, expected):
    if found != expected:
        sys.exit(
            f"{archive.name} lacks {sorted(expected - found)} and should not hold {sorted(found - expected)}"
        )


def install(environment, requirement):
    """By uv, or by pip if uv fails, as in the Makefile."""
    target = ["--python", environment / "bin/python"]
    request = ["--quiet", "--constraint", CHECKOUT / "constraints.txt", requirement]
    if subprocess.run([sys.executable, "-m", "uv", "pip", "install", *target, *request]).returncode:
        run(sys.executable, "-m", "pip", *target, "install", "--no-compile", *request)
    borrow_bytecode(environment)


def borrow_bytecode(environment):
    """Compiling torch and transformers again would take most of the time. Python ignores stale bytecode."""
    ours = Path(sysconfig.get_path("purelib"))
    theirs = environment / ours.relative_to(sys.prefix)
    for cache in list(ours.rglob("__pycache__")):
        copy = theirs / cache.relative_to(ours)
        if copy.parent.is_dir() and not copy.exists():
            # The tests run meanwhile, and their temporary files come and go.
            shutil.copytree(cache, copy, ignore=shutil.ignore_patterns("*.pyc.*"))


def check_without_the_extra(environment):
    said = run(environment / "bin/narrowgauge", "train", status=1).stderr
    if not said.startswith("error: training needs transformers"):
        sys.exit(f"without the extra, `narrowgauge train` should say what to install; it said:\n{said}")


def check_origin(environment):
    code = "import importlib.util; print(importlib.util.find_spec('narrowgauge').origin)"
    origin = Path(run(environment / "bin/python", "-c", code).stdout.strip())
    if not origin.is_relative_to(environment):
        sys.exit(f"narrowgauge should be imported from {environment}; it comes from {origin}")


def check_training(environment):
    run(environment / "bin/narrowgauge", "train", "--preset", "tiny", "--steps", str(STEPS), "--out", "run")
    losses = json.loads(Path("run/metrics.json").read_text())["loss"]
    if len(losses) != STEPS or not losses[-1] < losses[0]:
        sys.exit(f"the loss should fall over {STEPS} steps; got {losses}")


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode != status:
        words = " ".join(map(str, command))
        sys.exit(f"`{words}` exited with {done.returncode}, not {status}:\n{done.stdout}{done.stderr}")
    return done


if __name__ == "__main__":
    main()
