"""Other libraries' loaders. Each function takes a folder and a `Job`, and returns endless uint8 batches.

Each is set up as its own documentation advises for speed, and where it cannot do quite what dtrain does, it does less:

- timm's RandAugment applies each of two operations half of the time. The others' always apply theirs, so they get one.
- Albumentations resizes without antialiasing, as it does by default.
- None of them ever reaches the end of an epoch, where a loader may stall.
"""

import itertools
import math
import random
from pathlib import Path

import numpy as np
import simplejpeg
import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2


def forever(loader):
    return (batch[0] for _ in itertools.count() for batch in loader)


class Reshuffled(torch.utils.data.Sampler):
    """Every index once, over and over, in a new order each time."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        while True:
            yield from torch.randperm(self.length).tolist()


def _load(dataset, job, **options):
    sampler = Reshuffled(len(dataset))
    return forever(DataLoader(dataset, job.batch_size, sampler=sampler, num_workers=job.workers, **options))


def _paths(folder):
    """The folder's files, as `Reshuffled` orders them."""
    paths = sorted(folder.glob("*/*"))
    return (paths[index] for index in Reshuffled(len(paths)))


# torchvision, timm and webdataset


def _torchvision_steps(job):
    interpolation = v2.InterpolationMode(job.interpolation)
    if not job.train:
        return [v2.Resize(job.resized_side, interpolation), v2.CenterCrop(job.image_size)]
    if job.augment == "padded-crop":
        return [v2.RandomCrop(job.image_size, 4), v2.RandomHorizontalFlip()]
    steps = [v2.RandomResizedCrop(job.image_size, interpolation=interpolation), v2.RandomHorizontalFlip()]
    bilinear = v2.InterpolationMode.BILINEAR
    if job.policy == "timm-randaugment":
        steps.append(v2.RandAugment(1, round(3 * job.policy_magnitude), interpolation=bilinear))
    if job.policy == "trivialaugment":
        steps.append(v2.TrivialAugmentWide(interpolation=bilinear))
    if job.color_jitter:
        steps.append(v2.ColorJitter(job.color_jitter, job.color_jitter, job.color_jitter))
    if job.rotate:
        steps.append(v2.RandomRotation(job.rotate, bilinear))
    return steps


def _pillow_transform(job):
    return v2.Compose([*_torchvision_steps(job), v2.PILToTensor()])


def torchvision_pillow(folder, job):
    """As most scripts use it, and torchvision's own training script by default."""
    return _load(datasets.ImageFolder(folder, _pillow_transform(job)), job)


def torchvision_tensors(folder, job):
    """On uint8 tensors from the decoder on, which torchvision's documentation advises for speed."""

    def decode(path):
        return torchvision.io.decode_image(path, mode="RGB")

    return _load(datasets.ImageFolder(folder, v2.Compose(_torchvision_steps(job)), loader=decode), job)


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


def torchvision_in_memory(folder, job):
    return _load(InMemory(folder, _pillow_transform(job)), job)


def timm_folder(folder, job):
    """The workers' half of timm's prefetching loader, which leaves the floats to the GPU."""
    from timm.data import ImageDataset, create_transform
    from timm.data.loader import fast_collate

    policy = None
    if job.policy == "timm-randaugment":
        policy = f"rand-m{job.policy_magnitude:g}-mstd0.5-inc1"
    transform = create_transform(
        job.image_size,
        is_training=job.train,
        color_jitter=None,
        auto_augment=policy,
        interpolation=job.interpolation,
        use_prefetcher=True,
    )
    return _load(ImageDataset(str(folder), transform=transform), job, collate_fn=fast_collate)


def webdataset_shards(folder, job):
    import webdataset

    shards = sorted(map(str, folder.glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=100).repeat().shuffle(100).decode("pil")
    batches = samples.to_tuple("jpg", "cls").map_tuple(_pillow_transform(job), None).batched(job.batch_size)
    return forever(DataLoader(batches, None, num_workers=job.workers))


# Albumentations and SPDL


def _albumentations_policy(level, widest):
    """Albumentations has no policies. This is one of their operations, at random, at up to `level` out of 1."""
    import albumentations as A

    degrees, shear, shift = (135, 45, 0.18) if widest else (30 * level, 17 * level, 0.45 * level)
    factor = (1 - 0.9 * level, 1 + 0.9 * level)
    return A.OneOf(
        [
            A.NoOp(),
            A.Affine(shear={"x": (-shear, shear), "y": (0, 0)}),
            A.Affine(shear={"x": (0, 0), "y": (-shear, shear)}),
            A.Affine(translate_percent={"x": (-shift, shift), "y": (0, 0)}),
            A.Affine(translate_percent={"x": (0, 0), "y": (-shift, shift)}),
            A.Affine(rotate=(-degrees, degrees)),
            A.RandomBrightnessContrast(0.9 * level, 0),
            A.RandomBrightnessContrast(0, 0.9 * level),
            A.ColorJitter((1, 1), (1, 1), factor, (0, 0)),
            A.Sharpen(),
            A.Posterize(4),
            A.Solarize(),
            A.AutoContrast(),
            A.Equalize(),
        ],
        p=1,
    )


def _albumentations_after_crop(job):
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    steps = []
    if job.policy == "timm-randaugment":
        steps.append(_albumentations_policy(job.policy_magnitude / 10, widest=False))
    if job.policy == "trivialaugment":
        steps.append(_albumentations_policy(1, widest=True))
    if job.color_jitter:
        steps.append(A.ColorJitter(job.color_jitter, job.color_jitter, job.color_jitter, hue=0, p=1))
    if job.rotate:
        steps.append(A.Affine(rotate=(-job.rotate, job.rotate), p=1))
    return steps


def albumentations_folder(folder, job):
    import albumentations as A
    import cv2

    size = job.image_size
    interpolation = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}[job.interpolation]
    crop = [A.SmallestMaxSize(job.resized_side, interpolation=interpolation), A.CenterCrop(size, size)]
    if job.train:
        crop = [A.RandomResizedCrop((size, size), interpolation=interpolation), A.HorizontalFlip()]
    steps = A.Compose([*crop, *_albumentations_after_crop(job)])

    def load(path):
        return steps(image=simplejpeg.decode_jpeg(Path(path).read_bytes()))["image"]

    return _load(datasets.ImageFolder(folder, loader=load), job)


def _random_box(height, width):
    """(top, left, height, width), distributed as in `RandomResizedCrop`."""
    for _ in range(10):
        area, aspect = height * width * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        box_height, box_width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if box_height <= height and box_width <= width:
            return random.randint(0, height - box_height), random.randint(0, width - box_width), box_height, box_width
    side = min(height, width)
    return (height - side) // 2, (width - side) // 2, side, side


def spdl_folder(folder, job):
    """FFmpeg decodes, crops, resizes and flips, on threads. Albumentations adds the rest, which SPDL lacks."""
    import albumentations as A
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    rest = A.Compose(_albumentations_after_crop(job))

    def load(path):
        data = path.read_bytes()
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
        side = min(height, width) * job.image_size // job.resized_side
        top, left, height, width = _random_box(height, width) if job.train else ("(ih-oh)/2", "(iw-ow)/2", side, side)
        filters = [
            f"crop={width}:{height}:{left}:{top}",
            f"scale={job.image_size}:{job.image_size}:{job.interpolation}",
        ]
        if job.train and random.random() < 0.5:
            filters.append("hflip")
        pixels = spdl.io.to_numpy(spdl.io.load_image(data, filter_desc=",".join([*filters, "format=rgb24"])))
        return rest(image=pixels)["image"] if len(rest) else pixels

    builder = PipelineBuilder().add_source(_paths(folder)).pipe(load, concurrency=job.workers)
    pipeline = builder.aggregate(job.batch_size).pipe(np.stack).add_sink(3).build(num_threads=job.workers)
    with pipeline.auto_stop():
        yield from pipeline


# DALI and FFCV


def dali_folder(folder, job):
    """DALI's CPU operators. Its decoder is given the crop, and skips what it can."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug.rand_augment import rand_augment
    from nvidia.dali.auto_aug.trivial_augment import trivial_augment_wide

    size = [job.image_size, job.image_size]
    interpolation = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}[job.interpolation]

    def around(middle, reach):
        return fn.random.uniform(range=[middle - reach, middle + reach])

    @pipeline_def(batch_size=job.batch_size, num_threads=job.workers, device_id=None, enable_conditionals=True)
    def graph():
        files, labels = fn.readers.file(file_root=str(folder), shuffle_after_epoch=True)
        if job.train:
            images = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1])
            images = fn.resize_crop_mirror(images, size=size, interp_type=interpolation, mirror=fn.random.coin_flip())
        else:
            images = fn.decoders.image(files, device="cpu")
            images = fn.resize_crop_mirror(
                images, resize_shorter=job.resized_side, crop=size, interp_type=interpolation
            )
        if job.policy == "timm-randaugment":
            images = rand_augment(images, n=1, m=round(3 * job.policy_magnitude), shape=size)
        if job.policy == "trivialaugment":
            images = trivial_augment_wide(images)
        if job.color_jitter:
            factors = {name: around(1, job.color_jitter) for name in ("brightness", "contrast", "saturation")}
            images = fn.color_twist(images, **factors)
        if job.rotate:
            images = fn.rotate(images, angle=around(0, job.rotate), keep_size=True, fill_value=128)
        return images, labels

    pipeline = graph()
    pipeline.build()
    return (pipeline.run()[0] for _ in itertools.count())


def _ffcv(path, dataset, field, steps, job):
    from ffcv import DatasetWriter, Loader, transforms
    from ffcv.fields import IntField
    from ffcv.reader import Reader

    if not path.exists():
        writer = DatasetWriter(str(path), {"image": field, "label": IntField()}, num_workers=job.workers)
        writer.from_indexed_dataset(dataset())
    if job.train:
        steps = [*steps, transforms.RandomHorizontalFlip()]
    order = list(itertools.islice(Reshuffled(int(Reader(str(path)).num_samples)), 200_000))
    pipelines = {"image": [*steps, transforms.ToTensor()]}
    return forever(Loader(str(path), job.batch_size, job.workers, indices=order, pipelines=pipelines))


def ffcv_packed(folder, job, side):
    """FFCV reads only its own files, and has neither policies nor rotation."""
    from ffcv.fields import RGBImageField, decoders

    size = (job.image_size, job.image_size)
    decoder = decoders.CenterCropRGBImageDecoder(size, job.image_size / job.resized_side)
    if job.train:
        decoder = decoders.RandomResizedCropRGBImageDecoder(size)
    field = RGBImageField("jpg", max_resolution=side, jpeg_quality=90)
    return _ffcv(folder.with_name(f"photos-{side}.beton"), lambda: datasets.ImageFolder(folder), field, [decoder], job)


def ffcv_raw(folder, job):
    from ffcv.fields import RGBImageField, decoders
    from ffcv.transforms import RandomTranslate

    steps = [decoders.SimpleRGBImageDecoder(), RandomTranslate(4)]
    return _ffcv(folder.with_name("train.beton"), lambda: InMemory(folder), RGBImageField(), steps, job)
