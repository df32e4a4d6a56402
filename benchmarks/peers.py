"""Other libraries' loaders, each with 2 workers and giving shuffled, cropped and flipped uint8 batches."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2

WORKERS, SIZE = 2, 224


def forever(loader):
    return (batch[0] for _ in itertools.count() for batch in loader)


def _load(dataset, batch, **options):
    return forever(
        DataLoader(dataset, batch, True, num_workers=WORKERS, persistent_workers=True, drop_last=True, **options)
    )


def _crop():
    return v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip(), v2.PILToTensor()])


def torchvision_folder(folder, batch):
    return _load(datasets.ImageFolder(folder, _crop()), batch)


class InMemory(torch.utils.data.Dataset):
    """As torchvision's CIFAR10 holds its images."""

    def __init__(self, folder, transform=None):
        files = datasets.ImageFolder(folder)
        self.pixels, self.labels, self.transform = np.array([image for image, _ in files]), files.targets, transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, n):
        image = Image.fromarray(self.pixels[n])
        return self.transform(image) if self.transform else image, self.labels[n]


def torchvision_cifar(folder, batch):
    return _load(
        InMemory(folder, v2.Compose([v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), v2.PILToTensor()])), batch
    )


def decoder_alone(folder, batch):
    """No loader, but a yardstick: the whole of each file through libjpeg-turbo, and nothing else."""
    paths, pool, rng = np.array(sorted(folder.glob("*/*"))), ThreadPoolExecutor(WORKERS), np.random.default_rng(0)

    def decode(path):
        return simplejpeg.decode_jpeg(path.read_bytes()).shape

    while True:
        yield list(pool.map(decode, rng.choice(paths, batch)))


def timm_folder(folder, batch):
    from timm.data import ImageDataset, create_transform
    from timm.data.loader import fast_collate

    transform = create_transform(
        SIZE, is_training=True, color_jitter=None, interpolation="bilinear", use_prefetcher=True
    )
    return _load(ImageDataset(str(folder), transform=transform), batch, collate_fn=fast_collate)


def webdataset_shards(folder, batch):
    import webdataset

    samples = webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=100).shuffle(200)
    batches = samples.decode("pil").to_tuple("jpg", "cls").map_tuple(_crop(), None).batched(batch, partial=False)
    return forever(DataLoader(batches, None, num_workers=WORKERS, persistent_workers=True))


def dali_folder(folder, batch):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=batch, num_threads=WORKERS, device_id=None)
    def graph():
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True)
        crops = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1])
        return fn.flip(fn.resize(crops, size=[SIZE, SIZE]), horizontal=fn.random.coin_flip()), labels

    pipeline = graph()
    pipeline.build()
    return (pipeline.run()[0] for _ in itertools.count())


def _ffcv(path, dataset, field, batch, steps):
    from ffcv import DatasetWriter, Loader, transforms
    from ffcv.fields import IntField
    from ffcv.loader import OrderOption

    if not path.exists():
        DatasetWriter(str(path), {"image": field, "label": IntField()}, num_workers=WORKERS).from_indexed_dataset(
            dataset()
        )
    pipeline = [*steps, transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return forever(Loader(str(path), batch, WORKERS, order=OrderOption.RANDOM, pipelines={"image": pipeline}))


def ffcv_packed(folder, batch, side):
    from ffcv.fields import RGBImageField, decoders

    field = RGBImageField("jpg", max_resolution=side, jpeg_quality=90)
    steps = [decoders.RandomResizedCropRGBImageDecoder((SIZE, SIZE))]
    return _ffcv(folder.with_name(f"photos-{side}.beton"), lambda: datasets.ImageFolder(folder), field, batch, steps)


def ffcv_cifar(folder, batch):
    from ffcv.fields import RGBImageField, decoders
    from ffcv.transforms import RandomTranslate

    steps = [decoders.SimpleRGBImageDecoder(), RandomTranslate(4)]
    return _ffcv(folder.with_name("train.beton"), lambda: InMemory(folder), RGBImageField(), batch, steps)
