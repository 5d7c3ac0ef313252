"""Lists the PyTorch names that miniflow lacks, but replaces with placeholders.

Libraries import these names, annotate with them, or use them in `isinstance`. Any other missing
name raises AttributeError, so that `hasattr` reports it as missing.
"""

from __future__ import annotations

import dis
import inspect
from types import FrameType

# These packages contain machine code that links against PyTorch, so they count as not installed.
COMPILED_AGAINST_PYTORCH = (
    "apex", "bitsandbytes", "causal_conv1d", "deepspeed", "flash_attn", "mamba_ssm", "torchao",
    "torchaudio", "torchcodec", "xformers",
)  # fmt: skip
# These modules only register compiled ops with PyTorch, so they are imported as empty modules.
REGISTRATIONS = ("torchvision._autograd_registrations", "torchvision._meta_registrations")


def _within(parent: str, names: str) -> set[str]:
    return {f"{parent}.{name}" for name in names.split()}


# Every name in these packages is a placeholder, at any depth.
PACKAGES = {
    *_within(
        "torch",
        """_C _custom_ops _decomp _dynamo _export _functorch _guards _higher_order_ops _inductor
        _library _ops _prims_common _subclasses _utils ao export fft func futures fx hub masked
        nested onnx overrides package quantization return_types signal sparse""",
    ),
    *_within(
        "torch.distributed",
        """_composable _functional_collectives _shard _tensor algorithms checkpoint device_mesh
        distributed_c10d elastic fsdp launcher nn optim pipelining rpc run tensor""",
    ),
    *_within(
        "torch.distributions",
        """bernoulli beta constraints gumbel kl multivariate_normal relaxed_bernoulli
        transformed_distribution transforms utils wishart""",
    ),
    *_within("torch.autograd", "forward_ad functional graph profiler"),
    *_within("torch.nn", "attention.flex_attention attention.varlen quantized"),
    *_within("torch.nn.modules", "instancenorm lazy rnn"),
    *_within("torch.nn.utils", "fusion parametrizations parametrize prune stateless"),
    *_within("torch.utils", "_python_dispatch _sympy benchmark cpp_extension flop_counter"),
    *_within("torch.utils", "data.datapipes data.graph_settings model_zoo"),
}

# Single placeholders, by module. They must be listed because libraries also use them inside
# functions (in `isinstance` and in comparisons), where `is_mentioned_at_import` does not apply.
_NAMES = {
    "torch": """
        ByteStorage FloatStorage Storage SymBool SymFloat SymInt ScriptModule Stream
        channels_last_3d sparse_coo sparse_csr jagged
        complex32 chalf uint16 uint32 uint64 qint8 qint32 quint8 quint4x2
        float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu""",
    "torch.cuda": "CUDAGraph Stream",
    "torch.distributed": "DeviceMesh ProcessGroup",
    "torch.jit": "ScriptFunction ScriptModule",
    "torch.nn": """
        AdaptiveAvgPool3d AdaptiveLogSoftmaxWithLoss AdaptiveMaxPool3d AlphaDropout AvgPool3d
        BatchNorm3d Bilinear CTCLoss Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d
        CosineEmbeddingLoss DataParallel Dropout3d EmbeddingBag GRU GRUCell Hardshrink
        InstanceNorm1d InstanceNorm2d InstanceNorm3d LSTM LSTMCell LazyLinear LocalResponseNorm
        MarginRankingLoss MaxPool3d PixelShuffle PixelUnshuffle RNN RNNBase RNNCell Softshrink
        SyncBatchNorm Tanhshrink TripletMarginLoss UninitializedParameter""",
    "torch.nn.modules.batchnorm": "SyncBatchNorm",
    "torch.nn.parallel": "DataParallel",
    "torch.nn.parameter": "UninitializedBuffer UninitializedParameter",
    "torch.nn.utils.rnn": "PackedSequence",
    "torch.optim": "ASGD Adafactor Adamax LBFGS NAdam RAdam Rprop SparseAdam",
    "torch.optim.lr_scheduler": "CyclicLR",
    "torch.utils.data": "IterDataPipe MapDataPipe",
}
NAMES = {module: set(names.split()) for module, names in _NAMES.items()}


def is_in_package(path: str) -> bool:
    """Whether the path is one of PACKAGES, or lies in one."""
    parts = path.split(".")
    return any(".".join(parts[:count]) in PACKAGES for count in range(2, len(parts) + 1))


def is_mentioned_at_import(frame: FrameType) -> bool:
    """Whether `frame` is a module or class body that names an attribute outside any `try`.

    A missing name then becomes a placeholder, because an error there would stop a whole library
    from importing for the sake of an annotation or an entry in a table. Code that probes for the
    name, with `hasattr` or `try`, still learns that the name is missing.
    """
    code, position = frame.f_code, frame.f_lasti
    is_spelled_out = dis.opname[code.co_code[position]] in ("LOAD_ATTR", "IMPORT_FROM")
    if code.co_flags & inspect.CO_OPTIMIZED or not is_spelled_out:
        return False
    handled = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return not any(entry.start <= position < entry.end for entry in handled)
