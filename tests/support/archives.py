"""Packs files in the ways in which datasets are shipped."""

import gzip
import io
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

KINDS = ["tar", "tar.gz", "zip", "deflated.zip"]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"a" * 64)


def tar_bytes(files, tar_format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=tar_format) as tar:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


class _Pipe(io.BytesIO):
    """A zip that is written to this states each member's size after its data."""

    def seek(self, *_):
        raise OSError


def zip_bytes(files, method=zipfile.ZIP_STORED, streamed=False):
    with zipfile.ZipFile(packed := _Pipe() if streamed else io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


def pack(path, files):
    """Write {name: bytes} as the kind of file that `path` is named as."""
    if path.name.endswith(".parquet"):
        videos = [{"bytes": data, "path": name} for name, data in files.items()]
        pq.write_table(pa.table({"video": videos}), path, row_group_size=3)
    elif path.name.endswith(".zip"):
        method = zipfile.ZIP_DEFLATED if "deflated" in path.name else zipfile.ZIP_STORED
        path.write_bytes(zip_bytes(files, method, streamed="streamed" in path.name))
    else:
        data = tar_bytes(files)
        path.write_bytes(gzip.compress(data) if path.name.endswith("gz") else data)
    return path


def contents(rows):
    """Return each row's bytes, or the `DecodeError` that opening it gives."""
    from raypipe import DecodeError
    from raypipe.decode.demux.source import Source

    found = []
    for row in rows:
        try:
            source = Source(row["path"])
            found.append(source.read_at(0, source.size_bytes))
            source.close()
        except DecodeError as error:
            found.append(error)
    return found
