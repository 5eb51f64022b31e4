"""Resolves names such as raypipe:run, and prints every module that is then loaded."""

import pkgutil
import sys

for name in sys.argv[1:]:
    pkgutil.resolve_name(name)
print(*sys.modules)
