"""Reverse-mode differentiation."""

from miniflow.autograd import function, hooks
from miniflow.autograd.anomaly import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from miniflow.autograd.function import Function
from miniflow.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck
from miniflow.autograd.start import backward, grad
from miniflow.autograd.variable import Variable
from miniflow.core.modes import enable_grad, inference_mode, no_grad, set_grad_enabled
