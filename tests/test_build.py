"""setup.py, on a CMake project that has nothing to compile."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

FRAMEWORKS = [f"frameworks/{name}" for name in ("keras", "tensorflow", "torch")]
PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(empty NONE)
add_custom_target(count ALL COMMAND echo built >> ${CMAKE_SOURCE_DIR}/builds)
"""


def test_a_checkout_builds_again_once_the_first_builds_tools_are_gone(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "setup.py", tmp_path)
    for folder in ("native", "adaptrain", "launch", *FRAMEWORKS):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "native" / "CMakeLists.txt").write_text(PROJECT)
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    for _ in range(2):
        with tempfile.TemporaryDirectory() as tools:
            Path(tools, "ninja").symlink_to(shutil.which("ninja", path=path))
            subprocess.run(
                [sys.executable, "setup.py", "build_ext"],
                cwd=tmp_path,
                env={**os.environ, "PATH": os.pathsep.join([tools, path])},
                check=True,
                timeout=60,
            )
    assert (tmp_path / "native" / "builds").read_text().split() == ["built", "built"]
