"""Made-up secrets, put together at run time so that no scanner takes this file for a leak."""

import base64
import random
import string
from hashlib import sha256

from redea.redaction.shapes import named_secret


def named(**values):
    return [named_secret(name, value) for name, value in values.items()]


def noise(length, seed=0, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(f"{seed}/{length}").choices(alphabet, k=length))


def hashed_mark(name, value):
    return f"[redacted:{name}:{sha256(value.encode()).hexdigest()[:6]}]"


def key_lines(seed=0, size=1190, width=64):
    body = base64.b64encode(random.Random(seed).randbytes(size)).decode()
    return [body[at : at + width] for at in range(0, len(body), width)]


def private_key(lines, kind="RSA "):
    begin, end = (f"-----{edge} {kind}PRIVATE" + " KEY-----" for edge in ("BEGIN", "END"))
    return "\n".join([begin, *lines, end, ""])


TOKENS = {
    "sk-" + "ant-": "api03-" + noise(90),
    "sk-" + "proj-": noise(60) + "_" + noise(20),
    "sk" + "-": noise(48),
    "gh" + "p_": noise(36),
    "github" + "_pat_": noise(22) + "_" + noise(59),
    "gl" + "pat-": noise(20),
    "xo" + "xb-": "1234567890-" + noise(24),
    "sk_" + "live_": noise(24),
    "hf" + "_": noise(34),
    "npm" + "_": noise(36, 1),
    "AK" + "IA": noise(16, alphabet=string.ascii_uppercase),
    "AI" + "za": noise(35),
    "ey" + "JhbGciOiJIUzI1NiJ9.ey" + "J": noise(50) + "." + noise(43),
}
