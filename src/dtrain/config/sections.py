"""Every setting, once. The flags, their help and the TOML keys all come from here.

`None` means "work it out from the data and the model"; `config.toml` records the outcome.
"""

from dataclasses import dataclass
from typing import Any, Literal

from dtrain.config import labels, values
from dtrain.config.values import Size, setting

DEFAULT_TEMPERATURE = 2.0


def _operational(default: Any, help: str, **options: Any) -> Any:
    """A setting that leaves the batches and the mathematics alone, and so is no part of a run's identity."""
    return setting(default, help, may_change_on_resume=True, **options)


def _location(default: str | None, help: str) -> Any:
    return _operational(default, help, common=True, parse=values.locations, metavar="SOURCE")


def _size(help: str, common: bool = False) -> Any:
    return setting(None, help, common=common, parse=values.size, metavar="N|HxW")


def _time(default: float | None, help: str) -> Any:
    return _operational(default, help, low=0, parse=values.seconds, metavar="TIME")


def _code(help: str) -> Any:
    return setting(None, help, metavar="FILE.py:FUNCTION")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Data"""

    data: str = _location(
        "shapes", "a folder, manifest, shard pattern or URL, dataset name, .beton file or file.py:function"
    )
    val_data: str | None = _location(None, "the validation set, in any form that --data takes")
    test_data: str | None = _location(None, "the test set, evaluated at the end with the best weights")
    val_fraction: float | Literal["auto"] = setting(
        0.0,
        "if there is no validation set, hold out this part of each class as one; auto, as in finetune, suits the "
        "data's size",
        common=True,
        low=0,
        high=0.9,
        parse=values.number_or_auto,
        metavar="X|auto",
    )
    folds: int | None = setting(
        None, "cross-validation: divide the training data into this many folds", low=2, high=1000
    )
    fold: int | None = setting(None, "the fold that is the validation set, counted from 0", low=0)
    fold_field: str | None = setting(None, "the column or field that gives each sample's fold, in place of --folds")
    group_field: str | None = setting(
        None,
        "the column or field whose samples stay on one side of a split, or `ignore` (one called patient, subject, "
        "participant or group, with or without id)",
    )
    split_seed: int | None = setting(
        None, "the seed that draws the validation set (--seed for --val-fraction, and 0 for --folds)", low=0
    )
    classes: str | None = _operational(
        None, "a file of the class names: one on each line, or JSON", common=True, metavar="FILE"
    )
    num_classes: int | None = setting(
        None, "the number of the model's outputs (the number of classes in the data)", low=1, high=10_000_000
    )
    task: str | None = setting(
        None,
        "what a label means: classification, multi-label or regression (regression if the labels are floats)",
        parse=values.word,
    )
    channels: int | None = setting(
        None, "the model's input channels (the dataset's own, otherwise 3 for each image)", low=1, high=512
    )
    pixel_range: tuple[float, float] | None = setting(
        None,
        "LOW HIGH: the values of a 16-bit, 32-bit or float image that become 0 and 255 (16 bits; floats 0 to 1)",
        metavar="VALUE",
    )
    data_root: str | None = _operational(
        None, "the folder that a manifest's paths are relative to (the manifest's own)", metavar="DIR"
    )
    image_field: tuple[str, ...] = setting((), "a manifest's image columns, or a shard's image fields")
    label_field: tuple[str, ...] = setting(
        (),
        "a manifest's label column, or one for each class or target; for shards, a field or json.KEY",
    )
    label_separator: str | None = setting(
        None, "what separates the tags in a cell (whichever of | ; , the cells hold, otherwise spaces)", metavar="TEXT"
    )
    blank_labels: Literal["negative", "unknown"] | None = setting(
        None, "what a blank means in a column for one tag (a blank is refused)"
    )
    minus_one: Literal["negative", "unknown"] | None = setting(
        None, "what -1 means in a column for one tag (unknown; but refused if that leaves a class no negatives)"
    )
    split_field: str | None = setting(None, "the column of a manifest that gives the split of a row, or `ignore`")
    max_samples: int | None = setting(None, "use only this many samples of each split, chosen by --seed", low=1)
    balance_subset: bool = setting(False, "make --max-samples take equally many samples of each class")
    max_bad_samples: int = _operational(0, "how many unreadable images to tolerate before stopping", low=0)
    seed: int = setting(0, "the seed of the shuffle, the augmentation and the model", common=True, low=0)
    cache: Literal["auto", "none", "encoded", "decoded"] = _operational(
        "auto", "keep the images on the node; auto keeps decoded pixels in RAM where they fit"
    )
    cache_in: Literal["ram", "disk"] = _operational("ram", "where --cache keeps the images")
    cache_max_side: int | None = setting(None, "shrink images to this longer side as they are cached", low=1)
    cache_dir: str | None = _operational(None, "where the node's cache goes ($DTRAIN_CACHE, or $TMPDIR)", metavar="DIR")
    cache_size: int | None = _operational(
        None,
        "the most disk space for downloads, unpacked files and --cache-in disk, such as 20GB (half of the free disk)",
        low=1,
        parse=values.byte_count,
        metavar="SIZE",
    )
    label_form: labels.LabelForm | None = _operational(
        None, "what the task that --task names takes as a label, for the sources to read. It has no flag"
    )
    stored_class_list: str | None = _operational(
        None, "what the --classes file held when a run read it, to be used in the file's place. It has no flag"
    )
    has_deep_images: bool = _operational(False, "whether a run trained on images of over 8 bits. It has no flag")
    fetch_timeout: float = _time(30.0, "retry a download that is silent for this long")

    @property
    def named_group(self) -> str | None:
        """The column or field that `--group-field` names, if it names one."""
        return None if self.group_field in (labels.NO_COLUMN, labels.AS_PACKED) else self.group_field

    @property
    def takes_steps(self) -> bool:
        """False for a run that is only a probe, and so has no choice of weights to make."""
        return True

    @property
    def draws_validation_set(self) -> bool:
        """Whether the validation set is to be taken out of the training data."""
        return bool(self.val_fraction) or self.fold is not None


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    """Batches"""

    batch_size: int = setting(
        256, "the samples of one optimizer step, over all ranks; by default it suits the data", common=True, low=1
    )
    micro_batch_size: int | Literal["auto"] | None = _operational(
        None,
        "the most samples in one forward pass of a rank; gradients accumulate over the passes. auto finds the most "
        "that fit (auto on CUDA)",
        common=True,
        low=1,
        parse=values.count_or_auto,
        metavar="N|auto",
    )
    eval_batch_size: int | None = _operational(
        None, "the samples of one evaluation batch, over all ranks (--batch-size)", low=1
    )
    shuffle: Literal["full", "lanes", "none"] | None = setting(
        None, "lanes reads only a few shards at a time (lanes for shards, otherwise full)"
    )
    lanes: int = setting(16, "how many sequences of shards feed each batch side by side", low=1)
    lane_window: int = setting(2, "how many shards a lane shuffles together", low=1)
    repeats: int = setting(1, "repeated augmentation: how often each sample appears in its batch", low=1)
    balance_classes: bool = setting(False, "draw every class equally often, repeating the samples of small ones")
    workers: int | None = _operational(
        None, "loader workers for each rank (chosen from the rank's cores)", common=True, low=0, high=256
    )
    worker_type: Literal["auto", "threads", "processes"] = _operational(
        "auto", "whether the loader's workers are threads or processes"
    )
    read_ahead: int | None = _operational(
        None,
        "the most memory for each rank's training batches that are read ahead, such as 2GB (5% of the rank's share "
        "of the free memory, up to 512MB)",
        low=0,
        parse=values.byte_count,
        metavar="SIZE",
    )


@dataclass(frozen=True, kw_only=True)
class ImageConfig:
    """Images and augmentation"""

    image_size: Size | None = _size(
        "the size of the model's input (that of the pretrained weights, or of small images; otherwise 224)", True
    )
    max_image_size: int | None = setting(
        None, "without --image-size, run a vision transformer at no more than this size", low=1
    )
    max_upscale: float | None = setting(
        None, "without --image-size, enlarge small images at most this many times", low=1
    )
    eval_image_size: Size | None = _size("the size of the input in evaluation (--image-size)")
    start_image_size: Size | None = _size("progressive resizing: start at this size, and grow to --image-size")
    resize_span: tuple[float, float] = setting(
        (0.0, 0.75), "the part of the run over which the size grows, as its start and end", low=0, high=1
    )
    augment: Literal["resized-crop", "padded-crop", "none"] | None = setting(
        None, "the training crop (padded-crop for small images, otherwise resized-crop)", common=True
    )
    crop_scale: tuple[float, float] = setting(
        (0.08, 1.0), "the least and the most of the image's area that resized-crop takes", low=0.0001, high=1
    )
    crop_ratio: tuple[float, float] = setting(
        (3 / 4, 4 / 3), "the lowest and the highest aspect ratio of resized-crop", low=0.01, high=100
    )
    crop_padding: int = setting(4, "the black border that padded-crop adds, in pixels", low=0, high=1024)
    flip: bool | None = setting(None, "mirror half of the training images (on, unless --augment none)")
    alternate_flip: bool | None = setting(None, "make --flip mirror each image in every other epoch, and not at random")
    vflip: bool = setting(False, "turn half of the training images upside down, by a vertical flip")
    rot90: bool = setting(False, "turn each training image by 0, 90, 180 or 270 degrees")
    crop_pct: float | None = setting(
        None,
        "the share of the resized side that evaluation's centre crop keeps (0.875; 1 for small images)",
        common=True,
        low=0.1,
        high=2,
    )
    crop_mode: Literal["center", "center-floor", "squash", "border"] | None = setting(
        None,
        "how evaluation fits an image to the input: by cropping, stretching or padding it. center-floor "
        "rounds the crop's offset down, as transformers does",
    )
    interpolation: Literal["bilinear", "bicubic", "nearest"] | None = setting(
        None, "the resize filter (that of the pretrained weights, otherwise bilinear)"
    )
    mean: tuple[float, ...] | None = setting(
        None, "each channel's mean, on the 0-1 scale (that of the weights or the dataset, otherwise ImageNet's)", low=0
    )
    std: tuple[float, ...] | None = setting(
        None, "each channel's standard deviation, on the 0-1 scale (chosen as --mean is)", low=1e-6
    )
    normalize: bool = setting(True, "subtract the mean and divide by the std")
    color_jitter: tuple[float, ...] = setting(
        (), "one strength for the colour jitter, or those of brightness, contrast, saturation and hue", low=0, high=1
    )
    rotate: float = setting(0.0, "rotate by up to this many degrees", low=0, high=180)
    translate: float = setting(0.0, "shift by up to this part of a side", low=0, high=1)
    cutout: int = setting(0, "fill a random square with this side, in pixels, with the mean", low=0)
    random_erase: float = setting(0.0, "the chance of erasing a rectangle", low=0, high=1)
    policy: Literal["none", "randaugment", "timm-randaugment", "trivialaugment"] = setting(
        "none", "an automatic augmentation policy"
    )
    policy_ops: int = setting(2, "how many operations RandAugment applies to each image", low=1, high=16)
    policy_magnitude: float = setting(
        9.0, "RandAugment's magnitude: out of 30, or out of 10 for timm-randaugment", low=0, high=30
    )
    mixup: float = setting(0.0, "Mixup's alpha; 0 is off", low=0)
    cutmix: float = setting(0.0, "CutMix's alpha; 0 is off", low=0)
    mix_prob: float = setting(1.0, "the chance that Mixup or CutMix mixes a pair of samples", low=0, high=1)
    transform: str | None = _code("your own training transform, in place of the crop and flip")
    eval_transform: str | None = _code("your own evaluation transform")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Model"""

    model: str | None = setting(
        None,
        "a torchvision name, resnet9, airbench, timm/NAME, hf/OWNER/NAME, a model's folder or file.py:function "
        "(pretrained DINOv2 for your own images; from random weights, resnet9 for small images and otherwise resnet18)",
        common=True,
    )
    model_args: dict[str, Any] = setting(
        {}, "keywords for the model's constructor", parse=values.keywords, metavar="KEY=VALUE"
    )
    pretrained: bool | str | None = setting(
        None,
        "start from published weights, or from a run or a weights file (on for a model's folder, hf/OWNER/NAME and "
        "timm/NAME.TAG)",
        common=True,
        parse=values.switch_or_text,
        metavar="WEIGHTS",
    )
    zero_head: bool = setting(False, "with --pretrained, start a new head at zero in place of random weights")
    probe: bool | None = setting(None, "fit a new head on the frozen features before the first step (on in finetune)")
    freeze_backbone: bool = setting(False, "train only the head")
    train_blocks: int | None = setting(None, "train only the last N blocks and the head", low=1)
    lora: int | None = setting(
        None, "train only low-rank adapters of this rank, and the head", common=True, low=1, high=4096, metavar="RANK"
    )
    drop_path: float = setting(0.0, "the rate of stochastic depth at the last block", low=0, high=0.99)
    eval_flip: bool = setting(False, "in evaluation, average the outputs for an image and its mirror image")
    sync_bn: bool = setting(False, "compute batch-norm statistics over all ranks; it needs CUDA")

    @property
    def is_partly_frozen(self) -> bool:
        return bool(self.freeze_backbone or self.train_blocks or self.lora)


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    """Optimization"""

    epochs: int = setting(10, "the run's length in epochs; by default it suits the data's size", common=True, low=0)
    steps: int | None = setting(None, "the run's length in optimizer steps, in place of --epochs", common=True, low=1)
    steps_per_epoch: int | None = setting(None, "end each epoch after this many steps", low=1)
    optimizer: str = setting(
        "sgd", "sgd, adamw, lamb, muon, normalized-muon, timm/NAME or file.py:function", common=True
    )
    lr: float | None = setting(
        None,
        "the peak learning rate (0.1 for sgd and normalized-muon, otherwise 0.001; finetune fits it to the batch)",
        common=True,
        low=0,
    )
    lr_batch_size: int | None = setting(
        None, "the batch size that --lr is meant for; the rate is scaled to --batch-size", low=1
    )
    lr_scaling: Literal["linear", "sqrt"] = setting("linear", "how --lr-batch-size scales the rate")
    backbone_lr_scale: float | Literal["auto"] = setting(
        1.0,
        "the backbone's learning rate, as a multiple of the head's; auto follows the size of its weights",
        low=0,
        parse=values.number_or_auto,
        metavar="X|auto",
    )
    layer_decay: float = setting(1.0, "each layer's learning rate, as a multiple of the next layer's", low=0, high=1)
    momentum: float = setting(0.9, "the momentum of SGD and Muon", low=0, high=1)
    nesterov: bool = setting(False, "give SGD Nesterov momentum")
    betas: tuple[float, float] = setting(
        (0.9, 0.999),
        "the betas of AdamW and LAMB, and of the parameters that Muon leaves to AdamW",
        low=0,
        high=0.999999,
    )
    weight_decay: float = setting(1e-4, "the weight decay", common=True, low=0)
    decay_norms: bool = setting(True, "apply weight decay to normalisation layers and embeddings")
    decay_biases: bool = setting(True, "apply weight decay to the other layers' biases")
    schedule: str = setting(
        "cosine",
        "the learning rate's course: cosine, step, one-cycle, linear, constant or file.py:function",
        common=True,
        parse=values.schedule,
    )
    warmup_epochs: float = setting(0.0, "raise the learning rate linearly over this many epochs", low=0)
    warmup_steps: int | None = setting(None, "the warm-up's length in steps, in place of --warmup-epochs", low=0)
    min_lr: float = setting(0.0, "the learning rate at which the cosine and linear schedules end", low=0)
    lr_step_epochs: int = setting(30, "the epochs between two drops of the step schedule", low=1)
    lr_step_gamma: float = setting(0.1, "what each drop of the step schedule multiplies the rate by", low=0, high=1)
    loss: str | None = setting(
        None,
        "cross-entropy, bce, huber, l1, mse or file.py:function (cross-entropy; bce for tags; huber for regression)",
    )
    train_step: str | None = _code("your own loss of a micro-batch, given the model and the batch")
    label_smoothing: float = setting(0.0, "the share of each target that is spread over all classes", low=0, high=1)
    bce_threshold: float | None = setting(
        None, "with --loss bce, targets above this become 1, and the others 0", low=0, high=1
    )
    class_weights: tuple[float, ...] = setting((), "the loss's weight for each class", low=0)
    balance_loss: bool = setting(
        False, "weight each class by the inverse of its frequency; multi-label: its positives up to its negatives"
    )
    clip_grad: float | None = setting(None, "scale the gradient down to at most this norm", low=1e-12)
    ema: float = setting(0.0, "the decay of a moving average of the weights, such as 0.999; 0 is off", low=0, high=1)
    ema_every: int = setting(1, "the steps between two updates of the moving average", low=1)


@dataclass(frozen=True, kw_only=True)
class DistillConfig:
    """Distillation"""

    teacher: str | None = setting(
        None, "also learn from the outputs of this run, checkpoint, export or published model", metavar="RUN|MODEL"
    )
    distill_weight: float = setting(0.5, "the teacher's share of the loss; 1 ignores the labels", low=0, high=1)
    temperature: float = setting(
        DEFAULT_TEMPERATURE, "soften both models' probabilities by dividing their logits by this", low=0.01, high=100
    )
    teacher_image_size: Size | None = _size("the size of the teacher's input (the one that it was trained with)")
    teacher_classes: str | None = setting(
        None, "a file that names each of the teacher's outputs (the teacher's own names)", metavar="FILE"
    )


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The run"""

    out: str | None = _operational(None, "the run's folder (runs/MODEL-DATA-HASH)", common=True, metavar="DIR")
    fresh: bool = _operational(False, "move an earlier run aside and start again", common=True)
    resume_from: str | None = setting(
        None, "start a new run from this checkpoint's weights, optimizer and step", metavar="CHECKPOINT"
    )
    val_every: int | None = setting(None, "validate every N steps, in place of every epoch", low=1)
    best_by: str | None = setting(
        None,
        "the score that picks best.pt, such as f1 or loss (top1; multi-label: average_precision; regression: mae)",
        parse=values.score_key,
        metavar="KEY",
    )
    best_mode: Literal["max", "min"] | None = setting(
        None, "whether a higher or a lower --best-by is better, for a score of your own"
    )
    patience: int | None = _operational(None, "stop after N validations in a row without a better score", low=1)
    topk: tuple[int, ...] = _operational((1, 5), "the top-k accuracies to measure; top-1 and top-5 always are", low=1)
    metric: tuple[str, ...] = _operational(
        (),
        "more scores: balanced-accuracy, precision, recall, f1, auroc, average-precision, ece; rmse, r2; "
        "or file.py:function",
        parse=values.metrics,
        metavar="METRIC",
    )
    callback: tuple[str, ...] = _operational(
        (), "your own functions, called after each report", metavar="FILE.py:FUNCTION"
    )
    tracker: tuple[Literal["wandb", "mlflow"], ...] | None = _operational(
        None, "also send the curves to Weights & Biases, MLflow or both"
    )
    log_every: int = _operational(50, "the steps between two reports", low=1)
    checkpoint_every: int | None = _operational(None, "save every N steps, however long a save takes", low=1)
    checkpoint_interval: float = _time(
        900.0, "save when the last checkpoint is this old, in seconds or as 15m; 0 is never"
    )
    keep_last: int = _operational(2, "how many of the newest checkpoints to keep, counting last.pt", low=1)
    keep_every: int | None = _operational(None, "save a checkpoint every N steps that is never deleted", low=1)
    time_budget: float | None = _time(None, "save and stop this long after the start, such as 2h")
    hang_timeout: float = _time(900.0, "end a job that makes no progress for this long, such as 15m; 0 is never")
    max_nonfinite: int = _operational(10, "stop after N steps in a row whose loss or gradient is not finite", low=1)
    requeue: bool = _operational(False, "under SLURM, requeue on preemption and at the time limit")
    derived: tuple[str, ...] = _operational((), "in a stored config: the settings that dtrain chose. It has no flag")


@dataclass(frozen=True, kw_only=True)
class SpeedConfig:
    """Hardware"""

    device: Literal["auto", "cpu", "cuda"] = _operational("auto", "where to compute; auto takes a GPU if there is one")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _operational(
        "auto",
        "auto is bf16 where the device has it, otherwise fp16 on CUDA and fp32 on the CPU; fp32 never uses TF32",
        common=True,
    )
    compile: bool = _operational(False, "compile the train step with torch.compile", common=True)
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] | None = (
        _operational(None, "compile in this mode of torch.compile; reduce-overhead uses CUDA graphs")
    )
    shard_optimizer: bool = _operational(False, "each rank keeps only its part of the optimizer's state (ZeRO)")
    grad_checkpointing: bool = _operational(False, "save memory by computing each block again in the backward pass")
    threads: int | None = _operational(None, "torch's threads for each rank (chosen from the rank's cores)", low=1)
    deterministic: bool = _operational(False, "use deterministic kernels, which a bit-identical resume on CUDA needs")
    bucket_mb: int = _operational(25, "how many MB of gradients DDP all-reduces at a time", low=1)
    compress_gradients: bool = _operational(False, "all-reduce gradients in bf16")
    profile: bool = _operational(False, "write a profiler trace of a few steps to the run's folder")
