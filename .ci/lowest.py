"""Prints each requirement in pyproject.toml that is needed at run time, pinned to the lowest version that it allows."""

import re
import tomllib
from pathlib import Path

# The other extras bring frameworks that need newer versions of the core's dependencies.
EXTRAS = "cost", "otel", "postgres", "trio"

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in [
    *project["dependencies"],
    *(r for extra in EXTRAS for r in project["optional-dependencies"][extra]),
]:
    print(re.sub(r"\[.*\]", "", requirement).replace(">=", "=="))
