"""A metric of your own that picks the best checkpoint: Cohen's kappa.

    python examples/cohens_kappa.py
    torchrun --nproc_per_node=2 examples/cohens_kappa.py

The same function also serves on the command line:

    dtrain --metric examples/cohens_kappa.py:kappa --best-by kappa --best-mode max

Kappa is not a mean over samples, so an average of its values on batches would be wrong. dtrain calls the function
once for each validation, with the whole split, however many ranks there are.
"""

import dtrain


def kappa(outputs, labels):
    """The agreement of predictions and labels: 1 if it is perfect, and 0 if it is what chance would give.

    `outputs` are logits, [N, classes], and `labels` are class numbers, [N].
    """
    count, num_classes = outputs.shape
    predictions = outputs.argmax(dim=1)
    agreement = (predictions == labels).double().mean()
    predicted_shares = predictions.bincount(minlength=num_classes).double() / count
    true_shares = labels.bincount(minlength=num_classes).double() / count
    by_chance = predicted_shares @ true_shares
    return (agreement - by_chance) / (1 - by_chance)


if __name__ == "__main__":
    config = dtrain.Config(
        data="shapes",
        max_samples=1024,
        model_args={"width": 8},
        epochs=3,
        batch_size=32,
        best_by="kappa",  # a function's score has the function's name
        best_mode="max",
        out="runs/cohens-kappa",
    )
    dtrain.train(config, metric=kappa)
