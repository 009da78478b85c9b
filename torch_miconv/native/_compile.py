"""Compile one unit with torch.utils.cpp_extension. Run as a script by extension.py.

cpp_extension takes its compilers from the environment at import, and keeps what it builds loaded. In a
process of its own, neither touches the user's program.
"""

import sys

from torch.utils import cpp_extension


def main(name: str, source: str, include: str, folder: str, *flags: str) -> None:
    gpu = source.endswith(".cu")
    cpp_extension.load(
        name,
        [source],
        extra_cflags=[] if gpu else list(flags),
        extra_cuda_cflags=list(flags) if gpu else [],
        extra_ldflags=["-Wl,--as-needed", "-ldl"],  # so that kernels depend on no library of PyTorch's
        extra_include_paths=[include],
        build_directory=folder,
        is_python_module=False,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
