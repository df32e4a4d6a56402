import io
import random
import tarfile
from pathlib import Path

import pytest

from dtrain.data.index.tar_members import BLOCK, Damage, list_files


def archive_of(members, tar_format=tarfile.PAX_FORMAT):
    """The archive's bytes, and how many of them come before its closing zeros."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tar_format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
        end = archive.offset
    return file.getvalue(), end


def listed(data, start=0, size=None):
    Path("a.tar").write_bytes(data)
    with open("a.tar") as file:
        files = list_files(file.fileno(), size or len(data), start)
        return [(name, data[offset : offset + length]) for name, (offset, length) in files]


@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_whole_archive_gives_its_members_and_every_cut_of_it_is_refused(tar_format):
    draw = random.Random(0)
    for _ in range(5):
        names = [f"{draw.choice(['', 'é/', 'x' * 120])}{number}.png" for number in range(4)]
        members = [(name, draw.choice([b"", bytes(1500), draw.randbytes(700)])) for name in names]
        whole, end = archive_of(members, tar_format)
        assert listed(whole) == listed(whole[: end + BLOCK]) == members
        assert listed(whole + whole) == members * 2
        assert listed(b"before" + whole + b"after", start=6, size=6 + len(whole)) == members
        for length in range(0, end + BLOCK, BLOCK // 2):
            with pytest.raises(Damage, match="cut short"):
                listed(whole[:length])


def test_a_damaged_header_in_the_middle_is_not_taken_for_the_end():
    whole, _ = archive_of([("a.png", b"a"), ("b.png", b"b"), ("c.png", b"c")])
    with pytest.raises(Damage, match=r"no valid tar header, after a\.png"):
        listed(whole.replace(b"b.png", b"B.png"))


@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [
        (tarfile.REGTYPE, 2**60, "cut short"),
        (tarfile.REGTYPE, -BLOCK, "no valid tar header"),
        (tarfile.XHDTYPE, 2**60, "over the limit"),
        (tarfile.GNUTYPE_LONGNAME, 2**60, "over the limit"),
    ],
)
def test_a_header_that_claims_an_absurd_size_allocates_nothing(kind, size, message):
    info = tarfile.TarInfo("a.png")
    info.size, info.type = size, kind
    with pytest.raises(Damage, match=message):
        listed(info.tobuf(tarfile.GNU_FORMAT) + bytes(2 * BLOCK))
