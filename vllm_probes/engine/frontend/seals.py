"""Carries a verdict from a prefill node to a decode node, through fields that clients can read and write."""

import base64
import hashlib
import os

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ...routing.decider import Verdict
from ...routing.deployment import Deployment
from ...routing.weights import Weights

SECRET = "VLLM_PROBES_SECRET"
_NONCE_BYTES = 12


class Seals:
    """Encrypted, since a verdict holds scores. The key comes from the probes' weights, which clients do not have."""

    def __init__(self, weights: Weights, secret: str) -> None:
        self.cipher = AESGCM(hashlib.sha256(weights.columns.weights.tobytes() + secret.encode()).digest())

    @classmethod
    def of(cls, deployment: Deployment, weights: Weights) -> "Seals | None":
        """None if anyone could download the weights, and there is no secret."""
        is_published = any(policy.file.probes.startswith("hf://") for policy in deployment.policies)
        secret = os.environ.get(SECRET, "")
        return None if is_published and not secret else cls(weights, secret)

    def seal(self, subject: bytes, verdict: Verdict) -> str:
        """`subject` is all that the verdict depends on."""
        nonce = os.urandom(_NONCE_BYTES)
        return base64.b64encode(nonce + self.cipher.encrypt(nonce, msgspec.msgpack.encode(verdict), subject)).decode()

    def open(self, subject: bytes, sealed: object) -> Verdict | None:
        """None unless one of our nodes sealed it, for this subject."""
        try:
            data = base64.b64decode(str(sealed))
            content = self.cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], subject)
        except (ValueError, InvalidTag):
            return None
        return msgspec.msgpack.decode(content, type=Verdict)
