"""Runs a program with every DataLoader in it switched to ringfeed."""

import os
import runpy
import sys

from . import install

_USAGE = """usage: python -m ringfeed.torch SCRIPT [ARGUMENT...]
       python -m ringfeed.torch -m MODULE [ARGUMENT...]

Runs a program as python would, after ringfeed.torch.install()."""


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help"]:
            print(_USAGE)
        case ["-m", module, *_]:
            install()
            sys.argv = arguments[1:]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if os.path.exists(script):
            install()
            sys.argv = arguments
            sys.path[0] = os.path.dirname(os.path.realpath(script))
            runpy.run_path(script, run_name="__main__")
        case _:
            if arguments:
                print(f"there is no script {arguments[0]!r}", file=sys.stderr)
            print(_USAGE, file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
