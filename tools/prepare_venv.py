"""Usage: prepare_venv.py VENV GROUP...

Creates VENV if need be, and installs whatever those dependency groups of pyproject.toml lack, or have in a version
outside their bounds. It uses the network only then, and borrows the packages of the interpreter that runs it if they
include a usable PyTorch.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import operator
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

PROGRAMS = ("cmake", "ninja")  # any copy on the PATH will do
# A new environment has no `packaging`, so these bounds are read here. Any other form is left to pip.
BOUNDS = {">=": operator.ge, "<": operator.lt}


def release(version: str) -> list[int]:
    """The first dotted number, without its trailing zeros: [2, 16] from 2.16.0+cu132."""
    dotted = re.findall(r"\d+(?:\.\d+)*", version)[0]
    return [int(part) for part in re.sub(r"(\.0+)+$", "", dotted).split(".")]


def installed_version(name: str) -> str | None:
    if name in PROGRAMS:
        return subprocess.check_output([name, "--version"], text=True) if shutil.which(name) else None
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_met(requirement: str) -> bool:
    if not (match := re.fullmatch(r"([\w.-]+)((?:,?(?:>=|<)[\d.]+)*)", requirement.replace(" ", ""))):
        return False
    name, bounds = match[1], re.findall(r"(>=|<)([\d.]+)", match[2])
    if name == "nvidia-cudnn-frontend" and os.environ.get("CUDNN_FRONTEND_PATH"):
        return True  # only its headers are used
    if (version := installed_version(name)) is None:
        return False
    return all(BOUNDS[sign](release(version), release(bound)) for sign, bound in bounds)


def requirements_of(groups: list[str]) -> list[str]:
    import tomllib  # here, so that an older Python gets as far as main's message

    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    return [requirement for group in groups for requirement in project["dependency-groups"][group]]


def create(folder: Path) -> None:
    venv.create(folder, symlinks=True)
    if all(is_met(requirement) for requirement in requirements_of(["run"]) if requirement.startswith("torch")):
        # --system-site-packages would miss them when this interpreter is itself in a virtual environment.
        user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        lines = [f"import site; site.addsitedir({path!r})\n" for path in (*user, *site.getsitepackages())]
        packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
        Path(packages, "borrowed-packages.pth").write_text("".join(lines))


def install(requirements: list[str]) -> None:
    print("Installing", *requirements, "into", sys.prefix, flush=True)
    if importlib.util.find_spec("pip") is None and subprocess.call([sys.executable, "-m", "ensurepip"]) != 0:
        sys.exit("This Python cannot install pip. On Debian or Ubuntu, run `apt-get install python3-venv`.")
    if subprocess.call([sys.executable, "-m", "pip", "install", "--disable-pip-version-check", *requirements]) != 0:
        sys.exit(f"Could not install {', '.join(requirements)}. Offline, they must be installed already.")


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Python is {sys.version.split()[0]}, and 3.11 or later is needed. Try `make PYTHON=python3.12`.")
    folder = Path(sys.argv[1]).resolve()
    if Path(sys.prefix).resolve() != folder:
        python = folder / "bin" / "python"
        if not python.exists():
            create(folder)
        os.execv(python, [str(python), *sys.argv])
    if missing := [requirement for requirement in requirements_of(sys.argv[2:]) if not is_met(requirement)]:
        install(missing)


if __name__ == "__main__":
    main()
