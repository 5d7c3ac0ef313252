"""The losses of nn.functional, with their options."""

import numpy as np

from table import case

REDUCTIONS = ("mean", "sum", "none")


def functional(name):
    return lambda fw, *operands, **options: getattr(fw.nn.functional, name)(*operands, **options)


def reduced(losses, reduction, count=None):
    if reduction == "none":
        return losses
    count = np.size(losses) if count is None else count
    return np.sum(losses) / np.float64(count if reduction == "mean" else 1)


def pairs(low=-2.0, high=2.0, **choices):
    """An input and a target of one shape, and one of the choices for each option."""

    def inputs(draw):
        shape = draw.shape(draw.integer(0, 3))
        options = {name: draw.choice(*values) for name, values in choices.items()}
        options.setdefault("reduction", REDUCTIONS[draw.number % 3])
        return [draw.values(shape, low, high), draw.values(shape, low, high), options]

    return inputs


def huber(x, target, delta):
    gap = np.abs(x - target)
    return np.where(gap < delta, gap**2 / 2, delta * (gap - delta / 2))


def binary(p, target, pos_weight=1):
    return -(pos_weight * target * np.log(p) + (1 - target) * np.log1p(-p))


def elementwise(name, definition, inputs, **settings):
    def reference(*arrays, reduction, **options):
        return reduced(definition(*arrays, **options), reduction)

    case(name, functional(name), reference, inputs, **settings)


elementwise("l1_loss", lambda x, target: np.abs(x - target), pairs())
elementwise("mse_loss", lambda x, target: (x - target) ** 2, pairs())
elementwise("huber_loss", huber, pairs(delta=(0.5, 1.0, 2.0)))
elementwise(
    "smooth_l1_loss",
    lambda x, target, beta: huber(x, target, beta) / beta if beta else np.abs(x - target),
    pairs(beta=(0.0, 0.5, 1.0)),
)
elementwise("binary_cross_entropy", binary, pairs(0.05, 0.95))


def constants(draw, shape):
    """Weights, which get no gradient: in 16ths, exact in any dtype."""
    return draw.choice(None, draw.indices(shape, 24) + 8)


def as_weights(sixteenths, x):
    return None if sixteenths is None else sixteenths.to(x.dtype) / 16


def from_sixteenths(sixteenths):
    return 1 if sixteenths is None else sixteenths / 16


def logits_and_weights(draw):
    shape = draw.shape(draw.integer(1, 3))
    weights = [constants(draw, draw.broadcastable_to(shape)), constants(draw, shape[-1:])]
    reduction = REDUCTIONS[draw.number % 3]
    return [draw.values(shape, -8, 8), draw.values(shape, 0, 1), *weights, reduction]


case(
    "binary_cross_entropy_with_logits",
    lambda fw, x, target, weight, positive, reduction: (
        fw.nn.functional.binary_cross_entropy_with_logits(
            x,
            target,
            as_weights(weight, x),
            reduction=reduction,
            pos_weight=as_weights(positive, x),
        )
    ),
    lambda x, target, weight, positive, reduction: reduced(
        from_sixteenths(weight) * binary(1 / (1 + np.exp(-x)), target, from_sixteenths(positive)),
        reduction,
    ),
    logits_and_weights,
)


def divergence(x, target, reduction, log_target):
    losses = np.exp(target) * (target - x) if log_target else target * (np.log(target) - x)
    if reduction == "batchmean":
        return reduced(losses, "mean", x.shape[0] if x.ndim else 1)
    return reduced(losses, reduction)


case(
    "kl_div",
    functional("kl_div"),
    divergence,
    pairs(0.1, 1, reduction=("batchmean", "batchmean", "sum", "none"), log_target=(False, True)),
)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def classes_last(x):
    return np.moveaxis(x, 1, -1) if x.ndim > 1 else x


def scores(draw):
    """(classes,), (batch, classes) or with more dims; and the targets' shape and class count."""
    shape = draw.shape((2, 3, 1, 4)[draw.number % 4], least=1)
    *rest, classes = classes_last(np.empty(shape)).shape
    return draw.values(shape), tuple(rest), classes


def labelled(*smoothings):
    def inputs(draw):
        x, shape, classes = scores(draw)
        ignored = draw.choice(-100, -1, classes - 1)
        target = np.where(
            draw.mask(shape) & draw.mask(shape), ignored, draw.indices(shape, classes)
        )
        options = {"ignore_index": ignored, "reduction": draw.choice(*REDUCTIONS)}
        if (target == ignored).all():
            options["reduction"] = "sum"  # the mean over nothing has a test of its own
        if smoothings:
            options["label_smoothing"] = draw.choice(*smoothings)
        return [x, target, constants(draw, (classes,)), options]

    return inputs


def likelihood(logs, target, weight, ignore_index, reduction, label_smoothing=0.0):
    kept, weight = (target != ignore_index)[..., None], from_sixteenths(weight)
    chosen = (np.arange(logs.shape[-1]) == target[..., None]) * kept
    shares = (1 - label_smoothing) * chosen + label_smoothing * kept / logs.shape[-1]
    return reduced(-(logs * shares * weight).sum(-1), reduction, (chosen * weight).sum())


def with_class_weights(name):
    def call(fw, x, target, weight, **options):
        if fw.__name__ == "torch":
            x = x.contiguous()  # its nll_loss has no backward for a strided image
        return functional(name)(fw, x, target, as_weights(weight, x), **options)

    return call


def soft_labelled(draw):
    x, _, classes = scores(draw)
    options = {"reduction": draw.choice(*REDUCTIONS), "label_smoothing": draw.choice(0.0, 0.25)}
    return [x, draw.values(x.shape, 0, 1), constants(draw, (classes,)), options]


def soft_cross_entropy(x, target, weight, reduction, label_smoothing):
    logs, target = log_softmax(classes_last(x)), classes_last(target)
    shares = (1 - label_smoothing) * target + label_smoothing / logs.shape[-1]
    return reduced(-(logs * shares * from_sixteenths(weight)).sum(-1), reduction)


case(
    "nll_loss",
    with_class_weights("nll_loss"),
    lambda x, *rest, **options: likelihood(classes_last(x), *rest, **options),
    labelled(),
    draws=6,
)
case(
    "cross_entropy_of_classes",
    with_class_weights("cross_entropy"),
    lambda x, *rest, **options: likelihood(log_softmax(classes_last(x)), *rest, **options),
    labelled(0.0, 0.25),
    draws=8,
)
case(
    "cross_entropy_of_probabilities",
    with_class_weights("cross_entropy"),
    soft_cross_entropy,
    soft_labelled,
)
