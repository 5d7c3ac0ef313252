"""The benchmark models. Each is written once, for a framework `fw`: miniflow or PyTorch."""
