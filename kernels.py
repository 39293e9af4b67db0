"""Makes `import kernels` give `nbtune.kernels`.

Python prefers a package to a file of the same name, so Hugging Face's `kernels` wins wherever it is
installed, and neither distribution owns a file of the other's.
"""

from nbtune.kernels._alias import install

install()
