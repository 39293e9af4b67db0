"""What setup.cfg cannot say: the top-level folder `kernels/` is installed as `nbtune.kernels`."""

from setuptools import find_packages, setup

tuner = find_packages(include=["nbtune", "nbtune.*"], exclude=["nbtune.kernels"])
library = find_packages(include=["kernels", "kernels.*"])
setup(
    packages=[*tuner, *(f"nbtune.{package}" for package in library)],
    package_dir={"nbtune": "nbtune", "nbtune.kernels": "kernels"},
)
