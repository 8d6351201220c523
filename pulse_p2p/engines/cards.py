"""Which device an engine runs on."""

import torch

from pulse_p2p.errors import EngineError
from pulse_p2p.text import plain


def choose_device(name: str | None, flag: str = "--device") -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = plain(str(error).partition("\n")[0], 160)
        raise EngineError(f"The device '{plain(name)}' cannot be used ({reason}). Try {flag} cpu.") from None
    return device
