"""What setup.cfg cannot say: the top-level folder `kernels/` is installed as `nbtune.kernels`."""

import sys
from pathlib import Path

from setuptools import find_packages, setup

# Hugging Face's `kernels` has a plugin for setuptools, whose import the folder here would catch.
sys.path[:] = [each for each in sys.path if Path(each).resolve() != Path(__file__).resolve().parent]

tuner = find_packages(include=["nbtune", "nbtune.*"], exclude=["nbtune.kernels"])
library = find_packages(include=["kernels", "kernels.*"])
setup(
    packages=[*tuner, *(f"nbtune.{package}" for package in library)],
    package_dir={"nbtune": "nbtune", "nbtune.kernels": "kernels"},
)
