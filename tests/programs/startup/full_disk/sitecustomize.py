"""Makes every draft that one of Ray's workers writes land on a full disk."""

import builtins
import os
import sys


def open_on_a_full_disk(file, *arguments, real_open=open, **keywords):
    opened = real_open(file, *arguments, **keywords)
    if "/_scratch/" in str(file) and "default_worker" in sys.argv[0]:
        os.dup2(os.open("/dev/full", os.O_RDWR), opened.fileno())
    return opened


builtins.open = open_on_a_full_disk
