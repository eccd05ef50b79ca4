"""`scripts/prepare-venv`, on a project whose only dependency is pip, so nothing is downloaded."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "prepare-venv"

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the script requires a POSIX shell")


@pytest.fixture
def project(tmp_path):
    (directory := tmp_path / "project").mkdir()
    (directory / ".python-version").write_text("{}.{}\n".format(*sys.version_info))
    (directory / "constraints.txt").write_text("")
    (directory / "pyproject.toml").write_text('[dependency-groups]\npeers = ["pip"]\n')
    return directory


def run_script(project):
    environment = os.environ | {"PYTHON": sys.executable, "PIP_NO_INDEX": "1"}
    command = [SCRIPT, ".venv", "peers"]
    return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)


def list_actions(project):
    result = run_script(project)
    assert result.returncode == 0, result.stderr
    return [line.split()[1] for line in result.stdout.splitlines() if line.startswith("==>")]


def test_missing_interpreter_is_explained(project):
    (project / ".python-version").write_text("3.99\n")
    result = run_script(project)
    assert result.returncode == 1
    assert "uv python install 3.99" in result.stderr


def test_environment_is_reused_until_it_is_stale(project):
    assert list_actions(project) == ["Creating", "Installing"]
    assert list_actions(project) == []

    (project / "constraints.txt").write_text("numpy==2.6.0\n")
    assert list_actions(project) == ["Installing"]

    moved_project = shutil.move(project, project.with_name("moved project"))
    assert list_actions(moved_project) == ["Creating", "Installing"]
