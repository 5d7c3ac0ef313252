"""Language models, written on the public API: copy them freely."""

from miniflow.models.chat import Chat
from miniflow.models.configs import DecoderConfig, RopeScaling, T5Config
from miniflow.models.decoder import Decoder
from miniflow.models.pretrained import from_pretrained
from miniflow.models.t5 import T5

__all__ = ["T5", "Chat", "Decoder", "DecoderConfig", "RopeScaling", "T5Config", "from_pretrained"]
