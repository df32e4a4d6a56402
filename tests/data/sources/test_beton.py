import io
import tarfile

import numpy as np
import pytest
from PIL import Image
from support.runs import assert_same_batches, global_batches

import dtrain
from dtrain.data.index.formats import open_source
from dtrain.data.transforms.decode import decode
from dtrain.distributed.world import World
from dtrain.errors import UserError


def opened(path):
    return open_source(str(path), "--data", dtrain.Config(), World())["all"]


def test_raw_pixels_are_the_images_that_ffcv_was_given(shared):
    source, wanted = opened(shared / "beton/cifar-raw.beton"), {}
    with tarfile.open(shared / "cifar10-jpeg.tar.xz", "r|xz") as archive:
        for member in archive:
            if "/test/airplane/000" in member.name:
                wanted[10 * int(member.name[-8:-4])] = np.array(
                    Image.open(io.BytesIO(archive.extractfile(member).read()))
                )
            if len(wanted) == 10:
                break
    assert source.labels.tolist() == [n % 10 for n in range(100)]
    assert len(wanted) == 10 and all(np.array_equal(source.read(n)[0][0], pixels) for n, pixels in wanted.items())


def test_jpegs_are_the_photos_that_ffcv_was_given(shared):
    path = shared / "beton/photos-jpeg.beton"
    source = opened(path)
    assert source.labels.tolist() == list(range(0, 80, 4))
    for n, photo in enumerate(sorted(shared.glob("photos/*/*"))[:20]):
        ours = decode(source.read(n)[0][0])
        theirs = Image.open(photo).convert("RGB").resize(ours.shape[1::-1], Image.Resampling.BILINEAR)
        assert abs(ours - np.array(theirs, float)).mean() < 9
    assert_same_batches(global_batches(path, 3, batch_size=10), global_batches(path, batch_size=10))


def test_a_cut_file_is_refused(shared, tmp_path):
    (tmp_path / "a.beton").write_bytes((shared / "beton/cifar-raw.beton").read_bytes()[:-100])
    with pytest.raises(UserError, match=r"a\.beton is damaged.*cut short"):
        opened(tmp_path / "a.beton")
