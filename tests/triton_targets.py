"""Runs `scripts/check_tiles.py`. The release documented that check under this path."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    scripts = Path(__file__).parents[1] / "scripts"
    sys.path.insert(0, str(scripts))
    runpy.run_path(str(scripts / "check_tiles.py"), run_name="__main__")
