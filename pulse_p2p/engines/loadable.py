"""Whether any engine could serve a version, judged by its config and its layout. No weights are read."""

from pulse_p2p.checkpoints.config import CONFIG, other_release
from pulse_p2p.checkpoints.conversion import shapes_of
from pulse_p2p.checkpoints.skeleton import Fit, model_class
from pulse_p2p.engines.model_config import NO_CONFIG, ModelConfig
from pulse_p2p.errors import BadCheckpoint, EngineError, Unloadable, Unservable
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.version import VersionInfo

_SPARE_ELEMENTS = 1 << 27  # for masks and position tables, which no checkpoint holds


def check_family(info: VersionInfo) -> None:
    if CONFIG not in (files := info.files()):
        raise Unservable(NO_CONFIG)
    try:
        model_class(files)
    except Unservable as error:
        raise Unservable(f"{error}{other_release(files)}") from None


def is_same_model(info: VersionInfo, other: VersionInfo) -> bool:
    """Whether an engine that has loaded one needs only the other's weights. A tokenizer is nothing to it."""
    if info.manifest.layout != other.manifest.layout:
        return False
    if info.manifest.files == other.manifest.files:
        return True
    own, others = info.files(), other.files()
    return all(own.get(name) == others.get(name) for name in (CONFIG, ADAPTER_CONFIG))


def check_version(info: VersionInfo) -> None:
    """Raises `Unloadable`. The trainer checks this too, but a volunteer does not take its word."""
    try:
        ModelConfig.of(info)
        fit = Fit(shapes_of(info.served.specs), info.files())
        if fit.quantiser is None or fit.quantiser.is_known:  # vLLM and SGLang know more of them
            fit.check(info.served.specs)
    except (BadCheckpoint, EngineError) as error:
        raise Unloadable(f"{error}{other_release(info.files())}") from None
    # Another quantiser's tensors are not compared, and loading allocates whatever the config calls for.
    count = sum(tensor.numel() for tensor in (*fit.model.parameters(), *fit.model.buffers()))
    if count > 2 * info.served.count + _SPARE_ELEMENTS:
        raise Unloadable(f"The config calls for {count} values, and the weights have {info.served.count}.")
