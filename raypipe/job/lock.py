"""Keeps a second run out of an output folder while the first is alive."""

import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from raypipe.errors import ConfigError, JobError, StorageError
from raypipe.storage.folder import Folder, LocalFolder

LEASE_FILE = "_lease.json"
_RENEW_SECONDS = 10
_EXPIRY_SECONDS = 60
_SETTLE_SECONDS = 0.5
_NETWORK_FILE_SYSTEMS = ("nfs", "fuse", "cifs", "smb", "lustre", "ceph", "gpfs", "beegfs", "9p")


@contextmanager
def exclusive(folder: Folder) -> Iterator[Callable[[], None]]:
    """Lock a folder within the block, or raise `ConfigError` if another run is at work there.

    Yields a function that raises `JobError` if the lock has since been lost.
    """
    if isinstance(folder, LocalFolder):
        descriptor = os.open(folder.location, os.O_RDONLY)
        try:
            if _try_flock(folder, descriptor):  # which the kernel releases, even after kill -9
                yield lambda: None
                return
        finally:
            os.close(descriptor)
    with _Lease(folder) as lease:
        yield lease.check


def _try_flock(folder: Folder, descriptor: int) -> bool:
    """Take the kernel's lock. Return False where it might not reach other machines."""
    if _is_on_network(folder):
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"another run is writing to {folder}") from None
    except OSError as error:
        if error.errno not in (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _is_on_network(folder: Folder) -> bool:
    path = Path(folder.location).resolve()
    kinds = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    mounts = (str(each) for each in (path, *path.parents) if str(each) in kinds)
    return kinds.get(next(mounts, ""), "").startswith(_NETWORK_FILE_SYSTEMS)


def _process_space() -> str:
    """Return a text that is equal for two processes that can see each other's ids."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _has_ended(process_id: int) -> bool:
    try:
        return psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


class _Lease:
    """A file that its holder keeps renewing, for storage that has no locks.

    Two runs that start within moments both write it, and the one that reads the other's back
    gives way. Should both go on, they write equal shards, and receipts expose any mixed pair.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._token = folder, uuid.uuid4().hex
        self._stop, self._lost = threading.Event(), False
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def _holder(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._folder.read(LEASE_FILE)))
        except (FileNotFoundError, ValueError):
            return None

    def _write(self) -> None:
        lease = {"token": self._token, "renewed": time.time(), "host": socket.gethostname()}
        lease |= {"process": os.getpid(), "process_space": _process_space()}
        self._folder.write(LEASE_FILE, json.dumps(lease).encode())

    def _refuse_if_held(self) -> None:
        holder = self._holder()
        if holder is None or holder["token"] == self._token:
            return
        left_seconds = min(holder["renewed"] - time.time(), 0) + _EXPIRY_SECONDS
        if holder["process_space"] == _process_space():
            is_held = left_seconds > 0 and not _has_ended(holder["process"])
        else:
            # A holder on a pre-empted machine cannot say so. Its renewals stop, so watch for one,
            # even if the lease looks old: that machine's clock may be behind.
            is_held = self._is_renewed(holder, max(left_seconds, 1.5 * _RENEW_SECONDS))
        if is_held:
            raise ConfigError(
                f"another run is writing to {self._folder} "
                f"(process {holder['process']} on {holder['host']})"
            )

    def _is_renewed(self, holder: dict[str, Any], within_seconds: float) -> bool:
        deadline = time.monotonic() + within_seconds
        while (latest := self._holder()) == holder and time.monotonic() < deadline:
            time.sleep(1)
        return latest not in (holder, None)

    def __enter__(self) -> "_Lease":
        self._refuse_if_held()
        self._write()
        time.sleep(_SETTLE_SECONDS)
        if (holder := self._holder()) and holder["token"] != self._token:
            raise ConfigError(f"another run is writing to {self._folder}")
        self._renewer.start()
        return self

    def _keep_renewing(self) -> None:
        while not self._stop.wait(_RENEW_SECONDS):
            with suppress(StorageError):  # the job's own writes report an outage
                if (holder := self._holder()) and holder["token"] != self._token:
                    self._lost = True
                    return
                if not self._stop.is_set():
                    self._write()

    def check(self) -> None:
        if self._lost:
            raise JobError(f"another run has taken over {self._folder}")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop.set()
        self._renewer.join(_SETTLE_SECONDS)
        if not self._lost and not isinstance(error, StorageError):
            with suppress(StorageError):  # it then expires
                self._folder.remove(LEASE_FILE)
