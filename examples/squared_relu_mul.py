"""A fused op of your own: relu(x)**2 * multiplier, with kernels, a gradient and a pattern.

python examples/squared_relu_mul.py [--device cuda]
"""

import argparse
import math

import miniflow as flow
from miniflow import extension, nn

SOURCE = """
template <class T>
__global__ void forward(const T* x, const T* multiplier, T* y, i64 count) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const auto value = convert<Compute<T>>(x[i]);  // float for the 16-bit types
  const auto rectified = value < 0 ? 0 : value;
  y[i] = convert<T>(rectified * rectified * convert<Compute<T>>(multiplier[i]));
}

template <class T>
__global__ void backward(const T* dy, const T* x, const T* multiplier, T* dx, T* dm, i64 count) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const auto value = convert<Compute<T>>(x[i]), rectified = value < 0 ? 0 : value;
  const auto shared = convert<Compute<T>>(dy[i]) * rectified;
  dx[i] = convert<T>(2 * shared * convert<Compute<T>>(multiplier[i]));
  dm[i] = convert<T>(shared * rectified);
}
"""


def thread_per_element(function: str, x) -> extension.Launch:
    blocks = math.ceil(x.numel / 256)
    return extension.Launch(SOURCE, function, [x.dtype], [x.numel], blocks, threads=256)


def alike(x, multiplier) -> bool:
    return x.dtype.is_floating_point and (x.shape, x.dtype) == (multiplier.shape, multiplier.dtype)


class SquaredReluMul(extension.FusedOp):
    """relu(x)**2 * multiplier."""

    def infer(self, x, multiplier):
        if not alike(x, multiplier):
            raise flow.ArgumentError(f"expected floats of one shape, got {x} and {multiplier}")
        return x.new()

    def decompose(self, x, multiplier):
        return x.relu().square() * multiplier

    def cuda(self, x, multiplier):
        return thread_per_element("forward", x)

    def gradient(self, ctx, dy):
        return SquaredReluMulGrad()(dy, *ctx.inputs)


class SquaredReluMulGrad(extension.FusedOp):
    """The gradients of x and of the multiplier, from one kernel."""

    def infer(self, dy, x, multiplier):
        return x.new(), x.new()

    def decompose(self, dy, x, multiplier):
        shared = dy * x.relu()
        return 2 * shared * multiplier, shared * x.relu()

    def cuda(self, dy, x, multiplier):
        return thread_per_element("backward", x)


@extension.pattern
def squared_relu_times(result: extension.Traced) -> flow.Tensor | None:
    factors = result.made_by("mul")
    for gate, multiplier in zip(factors, factors[::-1]):
        for rectified in gate.made_by("square"):
            for x in rectified.made_by("relu"):
                if alike(x.meta, multiplier.meta):
                    return SquaredReluMul()(x.tensor(), multiplier.tensor())
    return None


class Mlp(nn.Module):
    """A model in plain ops. In a graph, the pattern above replaces them with the fused op."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 32), nn.Linear(8, 32), nn.Linear(32, 1)

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return self.down(self.gate(x).relu() ** 2 * self.up(x))


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
    device = parser.parse_args(arguments).device

    for dtype in (flow.float32, flow.bfloat16):
        x, multiplier = flow.randn(2, 7, 100, dtype=dtype, device=device)
        extension.check(SquaredReluMul(), x.requires_grad_(), multiplier.requires_grad_())
    print("The op agrees with its decompose and with finite differences.")

    model, x = Mlp().to(device), flow.randn(256, 8, device=device)

    @nn.Graph.trace
    def step(x: flow.Tensor) -> flow.Tensor:
        loss = nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2])
        loss.backward()
        return loss

    step.add_optimizer(flow.optim.AdamW(model.parameters(), lr=0.01))
    first, *_, last = (step(x).item() for _ in range(100))
    print(f"A graph that uses it took the loss from {first:.3f} to {last:.3f}.")
    return last / first


if __name__ == "__main__":
    main()
