"""`explain` calls nothing healthy that it could not read to its end."""

import bz2
import gzip
import lzma
import os

import pytest

LOG = b"".join(b"step %d %s\n" % (n, os.urandom(20).hex().encode()) for n in range(500))
LOG += b"torch.OutOfMemoryError: CUDA out of memory.\n"


@pytest.mark.parametrize(("packer", "name"), [(gzip, "a.gz"), (bz2, "a.bz2"), (lzma, "a.xz")])
def test_an_archive_that_is_cut_before_its_error_is_unknown(alone, packer, name):
    (alone.project / name).write_bytes(packer.compress(LOG)[:2000])
    result = alone("explain", name)
    assert result.status == 2
    assert "No error" not in result.out and f"{name} could not be read to the end" in result.out


def test_a_folder_with_a_log_that_cannot_be_read_is_unknown(alone):
    alone.write("logs/rank-0.log", "step 1\n")
    (alone.project / "logs/core").write_bytes(bytes(range(256)))
    assert alone("explain logs").status == 0
    (alone.project / "logs/rank-1.log").write_bytes(gzip.compress(LOG))
    result = alone("explain --json logs")
    assert (result.status, "rank-1.log: it is not text" in result.err) == (2, True)
