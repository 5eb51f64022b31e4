"""Prints the fingerprint of each kind of user code."""

from raypipe.shards.fingerprint import fingerprint
from tests.shards.test_fingerprint import MAKERS

for make in MAKERS.values():
    print(fingerprint(make(1)))
