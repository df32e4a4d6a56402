"""Other data is read by the columns that were named for the run, where it has them."""

import shutil
from pathlib import Path

import pytest
import torch
from support import runs
from support.images import write_tar
from torch.utils.data import TensorDataset

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError

NAMED = {"image_field": "crop", "label_field": "reviewed", "group_field": "ward"}


def manifest(name, folder, titles="path,crop,label,reviewed,ward"):
    """The columns that a guess would take hold one image and one label throughout."""
    images = sorted(folder.glob("*/*"))
    rows = [titles]
    for place, image in enumerate(images):
        cells = {"path": images[0], "crop": image, "label": "ant", "reviewed": image.parent.name}
        cells |= {"ward": f"w{len(images)}-{place % 3}", "file": image, "class": image.parent.name}
        rows.append(",".join(str(cells[title]) for title in titles.split(",")))
    Path(name).write_text("\n".join(rows))
    return name


def scores(data, **flags):
    found = dtrain.evaluate("run", data, workers=0, **flags)
    return [found[name] for name in ("count", "loss", "top1")]


@pytest.fixture(autouse=True)
def trained(photos):
    runs.train(data=manifest("old.csv", photos / "train"), image_size=24, steps=1, workers=0, **NAMED)


def test_a_manifest_with_the_same_columns_is_read_as_the_runs_was(photos):
    new = manifest("new.csv", photos / "val")
    expected = scores(photos / "val")
    assert scores(new) == pytest.approx(expected)
    assert scores(new, label_field="label") != pytest.approx(expected)
    assert len({row["key"] for row in dtrain.predict("run", new, workers=0)}) == 15
    labels = dtrain.predict("run", new, embeddings=True, workers=0)["labels"]
    assert labels.tolist() == [0] * 5 + [1] * 5 + [2] * 5


def test_data_without_those_columns_is_read_in_its_own_way(photos):
    expected = scores(photos / "val")
    main.run(["pack", str(photos / "val"), "packed", "--workers", "1"])
    others = [
        manifest(f"{titles}.csv", photos / "val", titles) for titles in ("file,class", "file,reviewed", "crop,class")
    ]
    described = shutil.copytree(photos / "val", Path("described"))
    rows = (f"{image.relative_to(described)},{image.parent.name}\n" for image in sorted(described.glob("*/*")))
    (described / "metadata.csv").write_text("file_name,label\n" + "".join(rows))
    others += [shutil.make_archive("archive", kind, photos / "val") for kind in ("tar", "gztar")]
    for data in [*others, described, "packed", shutil.make_archive("zipped", "zip", photos / "val")]:
        assert scores(data) == pytest.approx(expected), data
        assert len(dtrain.predict("run", data, workers=0)) == 15
    assert scores(TensorDataset(torch.zeros(4, 3, 24, 24, dtype=torch.uint8), torch.arange(4) % 3))[0] == 4


def test_a_mistake_in_the_named_column_is_refused_and_no_other_is_scored(photos):
    new = Path(manifest("new.csv", photos / "val"))
    new.write_text(new.read_text().replace(",ant,bee,", ",ant,wasp,", 1))
    with pytest.raises(UserError, match="wasp"):
        scores(new)


def test_a_column_that_the_run_knew_by_its_number_is_not_looked_for(photos):
    old = manifest("numbered.csv", photos / "train", "file,label,reviewed")
    runs.train(data=old, label_field="3", image_size=24, steps=1, workers=0, fresh=True)
    assert scores(manifest("new.csv", photos / "val", "file,class,ward")) == pytest.approx(scores(photos / "val"))


@pytest.mark.parametrize("lacking", [0, 7])
def test_a_shard_in_which_one_sample_lacks_the_named_label_is_refused_and_no_other_is_scored(photos, lacking):
    members = {}
    for place, image in enumerate(sorted(photos.glob("val/*/*"))):
        members |= {f"{place:02}.jpg": image.read_bytes(), f"{place:02}.cls": b"0"}
        if place != lacking:
            members[f"{place:02}.reviewed"] = image.parent.name.encode()
    write_tar(Path("new.tar"), members.items())
    with pytest.raises(UserError, match=f"the sample {lacking:02} has no label"):
        scores("new.tar")
