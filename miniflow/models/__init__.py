"""Language models. They are written on miniflow's public API, so you can copy and adapt them."""

from miniflow.models.chat import Chat
from miniflow.models.configs import DecoderConfig, RopeScaling, T5Config
from miniflow.models.decoder import Decoder
from miniflow.models.pretrained import from_pretrained
from miniflow.models.t5 import T5

__all__ = ["T5", "Chat", "Decoder", "DecoderConfig", "RopeScaling", "T5Config", "from_pretrained"]
