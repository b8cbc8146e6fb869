"""Run the snippets of a page of the docs, in the current folder: python tests/snippets.py PAGE

A block of `sh` or `python` runs; `console` is for what needs other machines or installs something.
"""

import re
import subprocess
import sys
from pathlib import Path


def snippets(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", Path(page).read_text("utf-8"), re.S | re.M)


def run(page):
    names = {}
    for language, code in snippets(page):
        if language == "python":
            exec(code, names)
        else:
            subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)


if __name__ == "__main__":
    run(sys.argv[1])
