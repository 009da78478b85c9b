"""Compile one unit with torch.utils.cpp_extension. Run as a script by extension.py.

cpp_extension takes its compilers from the environment at import, and keeps what it builds loaded. In a
process of its own, neither touches the user's program.
"""

import sys

from torch.utils import cpp_extension

# cpp_extension links against all of PyTorch. With the C++ runtime named first, a kernel needs nothing of it.
_LINK = ["-Wl,--as-needed", "-lstdc++", "-ldl"]
# A GPU's runtime lies in the build folder, and later beside the library. ninja and then a shell read this.
_RUNTIME_BESIDE = ["-L.", "-Wl,-rpath,'$$ORIGIN'"]


def main(name: str, source: str, include: str, folder: str, *flags: str) -> None:
    gpu = source.endswith(".cu")
    cpp_extension.load(
        name,
        [source],
        extra_cflags=[] if gpu else list(flags),
        extra_cuda_cflags=list(flags) if gpu else [],
        extra_ldflags=_LINK + _RUNTIME_BESIDE * gpu,
        extra_include_paths=[include],
        build_directory=folder,
        is_python_module=False,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
