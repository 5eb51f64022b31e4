"""Prints the fingerprint of each kind of user code."""

from raypipe.job.fingerprint import fingerprint
from tests.job.test_fingerprint import MAKERS

for make in MAKERS.values():
    print(fingerprint(make(1)))
